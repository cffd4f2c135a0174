//! Bytes go to RAM, and spill to SSD when RAM is full.

use crate::harness::script;

/// `holds_mib RAM SSD` checks what the only node holds in each tier, and `on_disk FOLDER` prints a folder's MiB.
fn with_both_tiers(body: &str) {
    needs!("fuse", "python3");
    let setup = r#"
        up --local 1 --ram ram --ram-size 16MiB --ssd ssd --ssd-size 32MiB
        used() { ifs status --json | python3 -c "import json, sys; print(json.load(sys.stdin)['nodes'][0]['$1']['used_bytes'])"; }
        holds_mib() { same "$(used ram) $(used ssd)" "$(($1 << 20)) $(($2 << 20))"; }
        on_disk() { echo $(($(du -sk "$1" | cut -f1) >> 10)); }
    "#;
    script(&format!("{setup}\n{body}\nifs down"));
}

#[test]
fn a_file_spills_from_ram_to_ssd_and_only_two_full_tiers_refuse_a_write() {
    with_both_tiers(
        r#"
        head -c 8M /dev/urandom >small; head -c 28M /dev/urandom >large
        cp small m/; holds_mib 8 0
        cp large m/; holds_mib 16 20
        same "$(on_disk ram) $(on_disk ssd)" "16 20"
        # Direct reads pass the page cache by, and so come from the tiers.
        for file in small large; do dd if=m/$file iflag=direct bs=1M status=none | cmp - $file; done

        fails 'No space left on device' cp large m/too-much
        holds_mib 16 32
        rm m/too-much m/large
        eventually holds_mib 8 0
        cp small m/again; holds_mib 16 0
        "#,
    );
}

#[test]
fn the_tier_hint_fills_ssd_first_and_spills_to_ram() {
    with_both_tiers(
        r#"
        head -c 36M /dev/urandom >file
        mkdir m/cold; ifs hint m/cold tier=ssd
        cp file m/cold/; holds_mib 4 32
        dd if=m/cold/file iflag=direct bs=1M status=none | cmp - file
        "#,
    );
}
