//! When glibc's allocator gives memory back to the system: not while the daemon works, and all it can afterwards.
#![allow(unsafe_code)]

use std::time::Duration;

use crate::tick::tick;

/// Left to itself, glibc unmaps and maps again the buffers of nearly every chunk.
const KEPT_BYTES: i32 = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// `progress` is a number that changes whenever there is work.
pub async fn manage(progress: impl Fn() -> u64) {
    for setting in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it takes no pointers, and locks the allocator.
        unsafe { libc::mallopt(setting, KEPT_BYTES) };
    }
    let (mut seen, mut trimmed) = (progress(), None);
    loop {
        tick(LOOK_EVERY).await;
        let now = progress();
        if std::mem::replace(&mut seen, now) == now && trimmed.replace(now) != Some(now) {
            // SAFETY: as above.
            let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
        }
    }
}
