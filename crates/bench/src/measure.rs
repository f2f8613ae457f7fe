//! Timing a process from start to exit.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

/// Each figure is the median of this many runs, taken in turn with those that it is compared to.
pub const RUNS: usize = 5;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub wall: Duration,
    pub cpu: Option<Duration>,
    pub peak_bytes: Option<u64>,
    pub rpc_calls: Option<u64>,
}

/// A program that was built beside this one.
pub fn built(name: &str) -> PathBuf {
    std::env::current_exe().expect("this program's path").with_file_name(name)
}

fn stat(pid: u32) -> Vec<String> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("a process");
    stat.rsplit_once(") ").expect("a name in parentheses").1.split(' ').map(str::to_owned).collect()
}

/// The CPU time that a process and its ended children have used.
pub fn cpu_time(pid: u32) -> Duration {
    Duration::from_millis(
        10 * stat(pid)[11..15].iter().map(|ticks| ticks.parse::<u64>().expect("a number")).sum::<u64>(),
    )
}

/// The most memory that a running process has had resident.
pub fn peak_bytes(pid: u32) -> Option<u64> {
    memory_bytes(pid, "VmHWM:")
}

/// One `field` of a running process's memory, such as `VmRSS:`.
pub fn memory_bytes(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.split_once(field)?.1.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Runs `command`, which must succeed.
pub async fn process(mut command: Command) -> Usage {
    let log = tempfile::NamedTempFile::new().expect("a log");
    let began_at = Instant::now();
    let mut child =
        command.stdout(Stdio::null()).stderr(log.reopen().expect("a log")).spawn().expect("the program");
    let watch = move || {
        let mut peak = None;
        // An ended process keeps its CPU time until it is waited for.
        while stat(child.id())[0] != "Z" {
            peak = peak.max(peak_bytes(child.id()));
            std::thread::sleep(Duration::from_millis(4));
        }
        let usage = Usage {
            wall: began_at.elapsed(),
            cpu: Some(cpu_time(child.id())),
            peak_bytes: peak,
            rpc_calls: None,
        };
        assert!(
            child.wait().expect("its end").success(),
            "{}",
            std::fs::read_to_string(log.path()).expect("the log")
        );
        usage
    };
    tokio::task::spawn_blocking(watch).await.expect("a good run")
}

pub fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> T {
    let mut values = Vec::from_iter(values);
    values.sort();
    values[values.len() / 2]
}

/// Runs of several jobs on the same events. The first job is the one that the others are compared to.
pub struct Comparison {
    events: u64,
    jobs: Vec<(String, Vec<Usage>)>,
}

impl Comparison {
    pub fn new(events: u64) -> Self {
        Self { events, jobs: Vec::new() }
    }

    pub fn add(&mut self, job: &str, usage: Usage) {
        match self.jobs.iter_mut().find(|(name, _)| name == job) {
            Some((_, runs)) => runs.push(usage),
            None => self.jobs.push((job.to_owned(), vec![usage])),
        }
    }

    pub fn print(&self) {
        self.print_as("");
    }

    /// With `title` after the count of events.
    pub fn print_as(&self, title: &str) {
        println!(
            "| {} events{title} | Seconds | Relative | Events/s | CPU s | Peak MB | RPC calls |",
            self.events
        );
        println!("|---|--:|--:|--:|--:|--:|--:|");
        let seconds = |runs: &[Usage]| median(runs.iter().map(|run| run.wall)).as_secs_f64();
        for (job, runs) in &self.jobs {
            let (seconds, first) = (seconds(runs), seconds(&self.jobs[0].1));
            let cpu = median(runs.iter().map(|run| run.cpu)).map(|cpu| format!("{:.2}", cpu.as_secs_f64()));
            let peak = runs
                .iter()
                .filter_map(|run| run.peak_bytes)
                .max()
                .map(|bytes| (bytes / 1_000_000).to_string());
            let calls = median(runs.iter().map(|run| run.rpc_calls)).map(|calls| calls.to_string());
            let rest = [cpu, peak, calls].map(Option::unwrap_or_default).join(" | ");
            println!(
                "| {job} | {seconds:.2} | {:.2} | {:.0} | {rest} |",
                seconds / first,
                self.events as f64 / seconds
            );
        }
        println!();
    }
}

pub fn folder_bytes(path: &Path) -> u64 {
    let Ok(entries) = path.read_dir() else { return path.metadata().map_or(0, |file| file.len()) };
    entries.map(|entry| folder_bytes(&entry.expect("an entry").path())).sum()
}

/// Prints the same named figures at several sizes, side by side. The first is the heading.
pub fn print_columns(columns: &[Vec<(&str, String)>]) {
    for (row, (name, _)) in columns[0].iter().enumerate() {
        println!(
            "| {name} | {} |",
            Vec::from_iter(columns.iter().map(|column| column[row].1.as_str())).join(" | ")
        );
        if row == 0 {
            println!("|---|{}", "--:|".repeat(columns.len()));
        }
    }
}
