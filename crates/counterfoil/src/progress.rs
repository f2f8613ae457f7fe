//! What a person sees on standard error: log lines, and progress while a pipeline catches up.

use counterfoil_core::{Health, Report, State};
use indicatif::{HumanCount, HumanDuration, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    io::{self, Write},
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant},
};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    fmt::{
        self,
        format::{DefaultFields, Format},
    },
    prelude::*,
};

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
/// How often progress is logged where there is no terminal to draw it on.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// The bars. They draw nothing unless standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// Whether the log is ours. Another subscriber's lines would tear the bars.
static OWNS_LOG: OnceLock<bool> = OnceLock::new();

/// Sends Counterfoil's log to standard error, unless the program already has a `tracing` subscriber.
pub fn init_logging() {
    OWNS_LOG.get_or_init(|| install(lines()));
}

/// The same, with each line as a JSON object, and no progress bars.
pub fn init_json_logging() {
    OWNS_LOG.get_or_init(|| {
        install(lines().json().flatten_event(true));
        false
    });
}

fn lines() -> fmt::Layer<Registry, DefaultFields, Format, fn() -> AboveBars> {
    fmt::layer().with_target(false).with_writer(|| AboveBars)
}

fn install(lines: impl Layer<Registry> + Send + Sync) -> bool {
    // Libraries' own lines could quote a URL with its key.
    let ours = Targets::new().with_target("counterfoil", tracing::Level::INFO);
    tracing_subscriber::registry().with(lines).with(ours).try_init().is_ok()
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed standard error must not stop the work.
        let _ = BARS.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows each pipeline's progress for as long as it is catching up, and nothing after.
pub(crate) async fn show(healths: Vec<Health>) {
    let mut backfills: Vec<Option<Backfill>> = healths.iter().map(|_| None).collect();
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        for (health, backfill) in healths.iter().zip(&mut backfills) {
            let report = health.report();
            match report.state {
                State::Backfilling => {
                    backfill.get_or_insert_with(|| Backfill::new(health.name(), &report)).show(&report)
                }
                State::Tailing | State::Stopped => *backfill = None,
                _ => {}
            }
        }
    }
}

struct Backfill {
    name: String,
    first_height: u64,
    logged_at: Instant,
    bar: Option<ProgressBar>,
}

impl Backfill {
    fn new(name: &str, report: &Report) -> Self {
        let bar = (OWNS_LOG.get() == Some(&true) && !BARS.is_hidden()).then(|| {
            let style =
                ProgressStyle::with_template("{prefix:.bold} {bar:24} {wide_msg}").expect("a valid template");
            BARS.add(
                ProgressBar::new(100)
                    .with_style(style)
                    .with_prefix(name.to_owned())
                    .with_finish(ProgressFinish::AndClear),
            )
        });
        Self {
            name: name.to_owned(),
            first_height: report.scanned_height.unwrap_or(0),
            logged_at: Instant::now(),
            bar,
        }
    }

    fn show(&mut self, report: &Report) {
        let (height, goal_height) = (report.scanned_height.unwrap_or(0), report.goal_height.unwrap_or(0));
        let (done, left) = (height.saturating_sub(self.first_height), goal_height.saturating_sub(height));
        let time_left = report.time_left_s.filter(|seconds| *seconds < 1 << 32).map(Duration::from_secs);
        let time_left = time_left.map(|time| format!(", {} left", HumanDuration(time))).unwrap_or_default();
        let text = format!(
            "block {} of {}, {} events/s{time_left}",
            HumanCount(height),
            HumanCount(goal_height),
            HumanCount(report.events_per_s)
        );
        match &self.bar {
            Some(bar) => {
                bar.set_position((100.0 * done as f64 / (done + left).max(1) as f64) as u64);
                bar.set_message(text);
            }
            None if self.logged_at.elapsed() >= LINE_INTERVAL => {
                self.logged_at = Instant::now();
                tracing::info!("{}: {text}", self.name);
            }
            None => {}
        }
    }
}
