//! The helpers of `prelude.sh` can fail, and a script starts in a known state.

use crate::harness::script;

#[test]
fn helpers_accept_only_the_failure_that_they_name() {
    script(
        r#"
        touch file
        is_false grep word file; absent missing; fails 'Not a directory' ls file/
        exits 1 is_false true
        exits 1 is_false no-such-command
        exits 1 is_false grep word missing
        exits 1 is_false cat missing
        exits 1 absent file
        exits 1 absent file/below
        exits 1 fails . true
        exits 1 fails . no-such-command
        exits 1 fails 'Input/output error' cat missing
        exits 1 refuses 1 . no-such-command
        exits 1 ended ''
        "#,
    );
}

#[test]
fn a_script_inherits_no_signal_state_umask_or_variable() {
    script(
        r#"
        same "$(umask) $(trap -p HUP INT QUIT PIPE TERM USR1 USR2)" "0022 "
        grep -E '^SigBlk:\s+0+$' /proc/self/status
        is_false printenv CARGO_MANIFEST_DIR
        "#,
    );
}
