//! Real programs, unmodified, whose steps run on different nodes.

use crate::harness::{in_pool, isolated};

/// Makes `$T/tree`, with sources and the odd kinds of file.
const TREE: &str = r#"
    mkdir -p "$T/tree/empty"; cp -a "$ROOT"/{src,docs,examples} "$T/tree"
    (
        cd "$T/tree"
        head -c 3M /dev/urandom >noise; ln noise twin; ln -s noise link; mkfifo fifo
        truncate -s 5M sparse; echo end >>sparse; chmod 400 sparse; touch -d @1 $'odd \n name'
    )
"#;

/// Runs `body` in a pool, where `ranks CMD...` starts one MPI rank on each of the three nodes.
fn with_mpi(body: &str) {
    needs!("root", "fuse", "ip", "mpirun.openmpi");
    isolated(&format!(
        r#"
        up --local 3; cd "$M"
        ranks() {{
            mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1 \
                -n 1 ifs exec --node n0 -- "$@" : -n 1 ifs exec --node n1 -- "$@" : -n 1 ifs exec --node n2 -- "$@"
        }}
        {body}
        cd /; ifs down
        "#
    ));
}

#[test]
fn a_parallel_c_build_redoes_only_what_changed() {
    needs!("make", "cc", "ar");
    in_pool(
        3,
        r#"
        cat >Makefile <<'END'
.RECIPEPREFIX = >
sum: main.c parts.a
> ifs exec --node n1 -- cc -o $@ $^
parts.a: $(patsubst %.c,%.o,$(wildcard part*.c))
> ifs exec --node n2 -- ar rcs $@ $?
part%.o: part%.c
> ifs exec --node n$$(($* % 3)) -- cc -MMD -c $<
-include *.d
END
        for part in {1..24}; do
            echo "enum { VALUE = $part };" >part$part.h
            printf '#include "part%s.h"\nint part%s(void) { return VALUE; }\n' $part $part >part$part.c
        done
        { echo '#include <stdio.h>'; printf 'int part%s(void);\n' {1..24}
          echo "int main(void) { printf(\"%d\", 0 $(printf '+ part%s()' {1..24})); }"; } >main.c
        make -j 6
        for node in n0 n1 n2; do same "$(on $node 'make -q && ./sum')" 300; done
        on n2 'echo "enum { VALUE = 107 };" >part7.h'
        same "$(on n1 'make -j 6' | grep -o -- '-c .*')" "-c part7.c"
        for node in n0 n1 n2; do same "$(on $node 'make -q && ./sum')" 400; done
        "#,
    );
}

#[test]
fn tar_unpacks_on_one_node_and_packs_the_same_on_another() {
    needs!("tar");
    let body = r#"
        pack='tar --sort=name --sparse --create tree'
        (cd "$T"; $pack >tree.tar)
        on n1 'tar -xpf "$T/tree.tar"'
        on n2 'tar --diff -f "$T/tree.tar"'
        on n2 "$pack >again.tar"
        mkdir "$T/back"; tar -xpf again.tar -C "$T/back"; tar --diff -f "$T/tree.tar" -C "$T/back"
        same "$(tar -tvf again.tar)" "$(tar -tvf "$T/tree.tar")"
    "#;
    in_pool(3, &format!("{TREE}{body}"));
}

#[test]
fn rsync_mirrors_a_tree_from_node_to_node() {
    needs!("rsync");
    let body = r#"
        mirror() {
            on n1 'rsync -aH --delete "$@" "$T/tree/" first' rsync "$@"
            rsync -aH --delete "$@" "$(mount_of n2)/first/" second
            same "$(on n1 'rsync -aH --delete --checksum --dry-run --itemize-changes "$T/tree/" second')" ""
        }
        mirror --sparse
        rm -r "$T/tree/docs"; mv "$T"/tree/{src,moved}
        echo changed | dd of="$T/tree/noise" bs=1 seek=1000000 conv=notrunc
        mirror --inplace --no-whole-file --checksum
    "#;
    in_pool(3, &format!("{TREE}{body}"));
}

#[test]
fn a_python_environment_made_on_one_node_serves_the_others() {
    needs!("python3");
    in_pool(
        3,
        r#"
        on n1 'python3 -m venv --copies env'
        # Both nodes then compile the same modules at once.
        find env -name __pycache__ -prune -exec rm -r {} +
        runs='env/bin/python -m pip --version | grep -F "$IFS_MOUNT/env/"'
        on n0 "$runs" & on n2 "$runs"; wait $!
        on n2 'env/bin/python -m pip --disable-pip-version-check uninstall --yes pip'
        exits 1 env/bin/python -c 'import pip'; says ModuleNotFoundError
        "#,
    );
}

#[test]
fn hdf5_is_written_by_all_nodes_and_locked_across_them() {
    needs!("h5pcc.openmpi", "h5repack");
    with_mpi(
        r#"
        h5pcc.openmpi -shlib -o columns "$ROOT/tests/e2e/programs/columns.c"
        ranks ./columns table.h5
        on n1 'h5repack -f GZIP=1 table.h5 packed.h5'
        on n2 'h5dump --noindex --width=1 --output=cells packed.h5'
        grep -oE '[0-9]+' cells | cmp - <(seq 0 59999)
        read=(ifs exec --node n2 -- h5dump --filedriver=sec2 --header table.h5)
        exits 1 flock table.h5 "${read[@]}"; says 'unable to open'
        "${read[@]}"
        "#,
    );
}

#[test]
fn strided_mpi_io_from_all_nodes_makes_one_file() {
    needs!("mpicc.openmpi");
    with_mpi(
        r#"
        mpicc.openmpi -o strided "$ROOT/tests/e2e/programs/strided.c"
        # ROMIO reads, patches and writes back whole stretches under locks; OMPIO writes each block.
        for library in ompio ^ompio; do
            for way in independent collective; do
                OMPI_MCA_io=$library ranks ./strided "$library-$way" $way
                od -An -v -td4 -w4 "$library-$way" | tr -d ' ' | cmp - <(seq 0 301199)
            done
        done
        "#,
    );
}
