//! Waiting that Ctrl-C can cut short, so that the caller gets to clean up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on SIGINT, SIGTERM and SIGHUP make every wait fail, and no longer end the process.
pub(crate) fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

/// Fails if the process has been interrupted since it started a lab.
pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Repeats `attempt` until it works, and fails with its last error after `patience`.
pub fn wait_until<T>(what: &str, patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        let (before, result) = (Instant::now(), attempt());
        check_interrupt()?;
        match result {
            Err(error) if started.elapsed() > patience => {
                return Err(error.context(format!("waited {patience:?} for {what}")));
            }
            // A costly attempt must leave the processor to what it waits for.
            Err(_) => {
                std::thread::sleep((2 * before.elapsed()).clamp(Duration::from_millis(20), Duration::from_millis(300)))
            }
            Ok(value) => return Ok(value),
        }
    }
}
