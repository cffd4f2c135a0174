//! Tunes glibc's allocator to keep freed memory while the daemon works, and to give all it can back afterwards.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::Runtime;

/// Left to itself, glibc unmaps and maps again the buffers of nearly every chunk.
const KEPT_BYTES: i32 = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(2);

pub async fn trim_when_idle(runtime: Arc<Runtime>, progress: impl Fn() -> u64) {
    for setting in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it takes no pointers, and locks the allocator.
        unsafe { libc::mallopt(setting, KEPT_BYTES) };
    }
    let (mut seen, mut trimmed) = (progress(), None);
    loop {
        runtime.tick(LOOK_EVERY).await;
        let now = progress();
        if std::mem::replace(&mut seen, now) == now && trimmed.replace(now) != Some(now) {
            // SAFETY: as above.
            let _ = runtime.jobs.blocking("runtime.trim_heap", || unsafe { libc::malloc_trim(0) }).await;
        }
    }
}
