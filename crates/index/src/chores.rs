//! What an index does beside its writer: merging the directory's runs, and syncing with the archive.

use crate::{
    Archive, Snapshot,
    store::{directory::Run, writer::Writer},
};
use counterfoil_core::{Result, local::is_simulated};
use parking_lot::Mutex;
use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};
use tokio::sync::watch;

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// The wait after a merge has failed, which keeps it from filling the log.
const MERGE_PAUSE: Duration = Duration::from_secs(60);

/// A thread. Dropping this stops it.
pub(crate) struct Chore {
    cancelled: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    /// Whether it may be writing files of the index, and so must be waited for.
    writes_files: bool,
}

impl Chore {
    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.cancelled.store(true, Relaxed);
        if let Some(thread) =
            self.thread.take().inspect(|thread| thread.thread().unpark()).filter(|_| self.writes_files)
        {
            // One that panicked has changed nothing.
            let _ = thread.join();
        }
    }
}

/// The writer, for as long as the index has it open, and where its snapshots go.
#[derive(Clone)]
pub(crate) struct Desk {
    pub writer: Arc<Mutex<Option<Writer>>>,
    pub snapshots: watch::Sender<Option<Arc<Snapshot>>>,
}

impl Desk {
    /// Runs `change`, which adds no block, and so wakes none of those who wait for one.
    fn quietly(&self, change: &mut dyn FnMut(&mut Writer) -> Result<()>) -> Result<()> {
        let mut writer = self.writer.lock();
        let Some(writer) = writer.as_mut() else { return Ok(()) };
        change(writer)?;
        self.snapshots
            .send_if_modified(|published| published.replace(Arc::new(writer.snapshot.clone())).is_none());
        Ok(())
    }

    fn start(&self, writes_files: bool, work: impl FnOnce(&Self, &AtomicBool) + Send + 'static) -> Chore {
        let (desk, cancelled) = (self.clone(), Arc::new(AtomicBool::new(false)));
        let stop = cancelled.clone();
        let work = move || work(&desk, &stop);
        if is_simulated() {
            work();
            return Chore { cancelled, thread: None, writes_files };
        }
        let thread = Some(std::thread::spawn(work));
        Chore { cancelled, thread, writes_files }
    }

    /// Merges the runs in `folder` until none is due. It holds the writer only to swap them.
    pub fn merge(&self, folder: PathBuf) -> Chore {
        self.start(true, move |desk, cancelled| {
            let due = |writer: &mut Writer| {
                Some((
                    Run::due_for_merge(&writer.snapshot.runs, &writer.snapshot.shelf)?.to_vec(),
                    writer.take_file_id(),
                ))
            };
            while let Some((runs, id)) = { desk.writer.lock().as_mut().and_then(due) } {
                let replaced = Run::merge(&folder, id, &runs, cancelled).and_then(|mut merged| {
                    desk.quietly(&mut |writer| {
                        merged.take().map_or(Ok(()), |merged| writer.replace_runs(&runs, merged))
                    })
                });
                if let Err(error) = replaced {
                    // Reads stay right with more runs, only slower.
                    tracing::warn!("the index cannot merge its directory for now: {error}");
                    return std::thread::park_timeout(if is_simulated() {
                        Duration::ZERO
                    } else {
                        MERGE_PAUSE
                    });
                }
                if cancelled.load(Relaxed) {
                    return;
                }
            }
        })
    }

    pub fn sync(&self, archive: &Archive) -> Result<()> {
        archive.sync(&|change| self.quietly(change))
    }

    pub fn keep_in_sync(&self, archive: Arc<Archive>) -> Chore {
        self.start(false, move |desk, cancelled| {
            while !cancelled.load(Relaxed) {
                // A failure is in the archive's report, and the next round tries again.
                let _ = desk.sync(&archive);
                std::thread::park_timeout(SYNC_INTERVAL);
            }
        })
    }
}
