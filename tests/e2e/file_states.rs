//! Every way for a job to end, crossed with every state that a file can be in at that moment.
//!
//! One job holds a file in each state, both in an output and outside it. Whatever the ending, the target must equal a
//! plain folder in which the same program ran, and so must what a second job on fewer nodes finds in the checkpoint.

use crate::harness::script;

struct Ending {
    name: &'static str,
    /// Ends the job, whose `ifs run` is `$job` and leads a process group.
    cause: &'static str,
    status: u8,
    /// How many signals the program must have seen: a second one would cut most clean-ups short.
    signals: u8,
    /// Whether the checkpoint is from the end of the job. If not, the target has newer work than it.
    is_checkpoint_last: bool,
}

const fn ending(name: &'static str, cause: &'static str, status: u8, signals: u8) -> Ending {
    Ending { name, cause, status, signals, is_checkpoint_last: true }
}

const ENDINGS: [Ending; 10] = [
    ending("success", "touch go", 0, 0),
    ending("failure", "touch fail go", 3, 0),
    ending("SIGTERM to ifs run", "kill -TERM $job", 143, 1),
    ending("SIGHUP to its process group", "kill -HUP -- -$job", 129, 1),
    ending("SIGINT to the daemons", "kill -INT $(daemons)", 143, 1),
    ending("SIGKILL to ifs run", "kill -KILL $job", 137, 1),
    ending("a time limit that signals each step's tasks", "kill -TERM $job $(daemons)", 143, 1),
    ending("a time limit that signals every process", "kill -TERM $(processes | grep -vx $$) || true", 143, 1),
    ending(
        "a node's death",
        r#"eventually eval 'ifs status --json | grep -q "\"degraded\":0"'
        kill -KILL "$(daemons n2)"; eventually eval 'ifs status | grep -E "^n2 +down"'; touch go"#,
        0,
        0,
    ),
    Ending {
        is_checkpoint_last: false,
        ..ending(
            "hibernation, with work after the checkpoint",
            "ifs checkpoint saved; touch stay go; eventually test -e done; ifs flush; kill -KILL $(daemons) -$job",
            137,
            0,
        )
    },
];

const JOB: &str = r#"
    processes() { grep -lszxF "T=$T" /proc/[0-9]*/environ | cut -d / -f 3; }
    daemons() { for pid in $(processes); do
        if [[ $(tr '\0' ' ' <"/proc/$pid/cmdline") == *"internal node "${1:-n?}" " ]]; then echo "$pid"; fi
    done 2>/dev/null; }
    states=$ROOT/tests/e2e/programs/states.py

    mkdir -p out plain/{out,scratch}
    echo 'from before' | tee out/appended >plain/out/appended
    for folder in out scratch; do seq 99999 >plain/$folder/restored; done
    FLUSH=true; export FLUSH; touch go; python3 "$states" plain/out plain/out plain/scratch; rm go held signals

    # An earlier job leaves a checkpoint. It holds an output that is not saved yet, unless write-back was quicker.
    up --local 2 --output out; mkdir m/scratch
    for folder in out scratch; do seq 99999 >m/$folder/restored; done
    ifs checkpoint saved; ifs down --discard

    FLUSH='ifs flush'
    flags=(--mount "$M" --ram "$T/ram" --replicas 2 --checkpoint saved --output out)
    set -m
    ifs run --local 3 "${flags[@]}" -- sh -c '
        ifs exec --node n1 -- python3 "$0" "$T/out" out scratch || exit
        touch "$T/done"; [ ! -e "$T/stay" ] || sleep 600; [ ! -e "$T/fail" ] || exit 3' "$states" &
    job=$!
    set +m
    trap 'kill -KILL -- -$job 2>/dev/null || true' EXIT
    eventually test -e held
"#;

#[test]
fn every_ending_keeps_files_in_every_state() {
    needs!("fuse", "python3");
    for Ending { name, cause, status, signals, is_checkpoint_last } in ENDINGS {
        println!("ending: {name}");
        script(&format!(
            r#"{JOB}
            {cause}
            ends_with {status} $job
            all_gone() {{ [[ -z $(daemons) ]]; }}
            eventually all_gone
            same "$(cat signals)" {signals}
            diff -r plain/out out
            if {is_checkpoint_last}; then nothing_mounted; fi

            ifs run --local 2 "${{flags[@]}}" -- sh -ec '
                if {is_checkpoint_last}; then diff -r "$T/plain" .; else cmp "$T/plain/scratch/saved" scratch/saved; fi
                for file in open mapped half-saved appended saved restored; do cmp "$T/plain/out/$file" out/$file; done'
            # A file that was removed after the checkpoint comes back with it, as nothing at the target is newer.
            {is_checkpoint_last} || rm -f out/unfinished
            diff -r plain/out out
            "#
        ));
    }
}
