//! Machines as sites set them up, and slips in describing them.

use crate::harness::{isolated, script, with_other_users};

#[test]
fn any_setuid_fusermount_will_do() {
    needs!("root", "fusermount3", "setpriv");
    with_other_users(
        r#"
        system=$(realpath "$(command -v fusermount3)")
        mkdir conda old; mount -t tmpfs tmpfs old
        install -m 755 "$system" conda/fusermount3; cp -p "$system" old/fusermount
        try() {
            grep "^ok    mounting: allowed through .*$1" <<<"$(as_user 65534 ifs doctor)"
            as_user 65534 ifs up --mount m; as_user 65534 ifs down --mount m
            as_user 65534 sh -c 'echo $$ >pid; exec ifs daemon --mount m' &
            eventually as_user 65534 ifs status --mount m; kill -KILL "$(cat pid)"; ends_with 137 $!
            as_user 65534 ifs down --force --mount m
            nothing_mounted
        }
        PATH=$T/conda:$PATH try bin/fusermount3
        mount --bind /dev/null "$system"
        PATH=$T/conda:$PATH:$T/old try old/fusermount
        mount -o remount,nosuid old
        PATH=$PATH:$T/old refuses 1 'only `ifs run`' as_user 65534 ifs daemon --mount m
        "#,
    );
}

#[test]
fn another_users_dead_mount_is_passed_over() {
    needs!("root", "fusermount3", "setpriv");
    with_other_users(
        r#"
        umount --all --lazy --no-canonicalize --types fuse.ifs
        ifs daemon --mount /ifs --ram "$T/ram" --ram-size 64MiB & eventually ifs status --mount /ifs
        kill -KILL $!; ends_with 137 $!
        rm "$(awk '$3 == "fuse.ifs" { print $1 }' /proc/mounts)"
        same "$(as_user 65534 ifs run -- printenv IFS_MOUNT)" "$T/ifs-user-65534/mnt"
        "#,
    );
}

#[test]
fn a_refused_user_namespace_gives_the_cure() {
    needs!("root", "userns", "setpriv", "cc");
    with_other_users(
        r#"
        # Ubuntu's AppArmor profile lets a user make user namespaces, and not mount in them.
        cc -o no_mount -DCALL=SYS_mount -DERROR=EACCES "$ROOT/tests/e2e/programs/refuse.c"
        mount -t tmpfs tmpfs /proc/sys/kernel
        cured_by() {
            refuses 1 "no setuid fusermount3.*user namespaces are refused.*$1" as_user 65534 ./no_mount ifs run --mount m -- true
            said=$(as_user 65534 ./no_mount ifs doctor || true)
            says '^FAIL  mounting'; says "fuse3 package, or .*$1"
        }
        cured_by seccomp
        echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        cured_by "AppArmor profile that gives $T/bin/ifs"
        echo 0 >/proc/sys/kernel/unprivileged_userns_clone
        cured_by unprivileged_userns_clone=1
        "#,
    );
}

#[test]
fn ssh_reads_the_systems_settings_inside_a_user_namespace() {
    needs!("root", "userns", "fusermount3", "setpriv", "ssh");
    with_other_users(
        r#"
        mount --bind /dev/null "$(realpath "$(command -v fusermount3)")"
        mount -t tmpfs -o mode=755 tmpfs /etc/ssh
        mkdir /etc/ssh/ssh_config.d policies
        echo 'Include ssh_config.d/*.conf' >/etc/ssh/ssh_config
        printf 'Port 2022\nInclude %s/policies/link\n' "$T" >/etc/ssh/ssh_config.d/50-site.conf
        echo 'Compression yes' >policies/real; ln -s real policies/link
        settings() { as_user 65534 ifs run --mount m -- ssh -G -T node; }
        same "$(settings | grep -E '^(port|compression) ' | xargs)" "port 2022 compression yes"
        same "$(stat -c %u /etc/ssh/ssh_config.d/50-site.conf)" 0
        # What ssh would refuse outside, it still refuses.
        chmod 666 policies/real
        exits 255 settings; says 'Bad owner or permissions'
        "#,
    );
}

#[test]
fn a_shared_tmpdir_gets_no_mount_point() {
    needs!("root", "fuse", "ip", "bindfs");
    isolated(
        r#"
        mkdir disk server; bindfs disk server
        [[ ! -e /ifs ]] || mount -t tmpfs -o ro tmpfs /ifs
        export TMPDIR=$T/server PBS_JOBID=${T##*/}
        point=$(ifs up --local 2 --ssd "$TMPDIR/ssd" --ssd-size 8MiB 2>log)
        [[ $point != "$T"/* ]]
        ifs status; ifs down
        [[ $point == /ifs ]] || rmdir "$point"
        same "$(ls disk)" ssd
        same "$(grep -c -- '--ssd .* seems to be on a file server' log)" 1
        "#,
    );
}

#[test]
fn a_tier_keeps_to_its_size_where_pages_are_large() {
    needs!("root", "fuse", "ip", "mkfs.xfs");
    isolated(
        r#"
        truncate -s 400M image; mkfs.xfs -q -b size=65536 image; mkdir ram
        # Before Linux 6.12, blocks could be no larger than pages.
        mount -o loop image ram || mount -t tmpfs -o huge=always tmpfs ram
        up --ram ram --ram-size 8MiB
        fill() { for file in {1..1000}; do head -c 500 /dev/urandom | dd of=m/$file status=none || return; done; }
        fails 'No space left on device' fill
        files=$(find m -size +0 -type f | wc -l)
        ((files >= 60 && files * 64 <= 8192)) || same "$files" "at most 128 files"
        ifs down
        "#,
    );
}

#[test]
fn slips_with_the_size_of_a_tier_are_refused() {
    needs!("fuse");
    script(
        r#"
        for size in 256M 2GiB '1.5 G' 25% 4096; do
            refuses 2 "takes a folder; give the size as --ram-size $size," run --ram "$size" -- true
            refuses 2 "--ssd-size $size," ifs daemon --ssd "$size"
            absent "$size"
        done
        refuses 2 'the folder goes to --ram' run --ram-size /dev/shm -- true
        mkdir 4096; run --ram ./256M --ssd 4096 -- true

        refuses 1 "--ram-size 500.0 TiB is more than the job's .* of memory" run --ram-size 500TiB -- true
        export SLURMD_NODENAME=n SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=2
        refuses 1 "more than the job's 200.0 MiB" ifs daemon --mount m --ram-size 201MiB
        run --ram-size 200MiB -- true
        nothing_mounted
        "#,
    );
}
