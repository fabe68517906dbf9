//! The report's file. It is written before each step, so that it names the step at which a driver hung or crashed.

use std::{fs::File, io::Write, path::PathBuf, sync::mpsc, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::FAILED;

/// The version of the JSON. Fields are added without changing it.
const FORMAT: u32 = 1;
/// A step takes a few seconds.
const PATIENCE: Duration = Duration::from_secs(180);

pub(super) struct ReportFile {
    path: PathBuf,
    contents: Value,
    /// Hears of each step. It is present on the rank that writes the file.
    watchdog: Option<mpsc::Sender<String>>,
}

/// Ends the job if no step follows the last in time.
fn watch(steps: &mpsc::Receiver<String>, path: &std::path::Path) {
    let mut step = String::new();
    loop {
        match steps.recv_timeout(PATIENCE) {
            Ok(next) => step = next,
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                crate::complain(format_args!(
                    "{step} has hung; {} has what came before",
                    path.display()
                ));
                matchwire::abort(FAILED);
            }
        }
    }
}

impl ReportFile {
    pub(super) fn new(path: PathBuf) -> Self {
        let contents = json!({
            "format": FORMAT, "version": env!("CARGO_PKG_VERSION"), "unfinished": null, "failures": [],
            "nodes": [], "providers": [], "checks": [], "results": [],
        });
        Self { path, contents, watchdog: None }
    }

    /// Makes this the rank that writes the file.
    pub(super) fn keep(&mut self) -> Result<()> {
        let (sender, steps) = mpsc::channel();
        let path = self.path.clone();
        std::thread::Builder::new().spawn(move || watch(&steps, &path))?;
        self.watchdog = Some(sender);
        Ok(())
    }

    pub(super) fn set(&mut self, field: &str, value: Value) {
        self.contents[field] = value;
    }

    pub(super) fn add(&mut self, list: &str, value: Value) {
        self.contents[list].as_array_mut().expect("it is a list").push(value);
    }

    fn list(&self, name: &str) -> &[Value] {
        self.contents[name].as_array().expect("it is a list")
    }

    pub(super) fn fail(&mut self, text: String) {
        self.add("failures", text.into());
    }

    pub(super) fn has_failures(&self) -> bool {
        !self.list("failures").is_empty()
    }

    pub(super) fn begin(&mut self, step: &str) -> Result<()> {
        let Some(watchdog) = &self.watchdog else { return Ok(()) };
        let _ = watchdog.send(step.to_owned());
        self.contents["unfinished"] = step.into();
        self.write()
    }

    /// Ranks that could not join all write, so each holds a lock where the file system has them.
    fn write(&self) -> Result<()> {
        let write = || {
            let mut file = File::options().create(true).append(true).open(&self.path)?;
            let _ = file.lock();
            file.set_len(0)?;
            file.write_all(format!("{:#}\n", self.contents).as_bytes())
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes the file for the last time, and returns a summary of it.
    pub(super) fn finish(&mut self, has_ended: bool) -> Result<String> {
        self.watchdog = None;
        if has_ended {
            self.contents["unfinished"] = Value::Null;
        }
        self.write()?;
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let row = |result: &Value| {
            let share =
                result["share_of_line"].as_f64().map(|share| format!("{:.0}%", 100.0 * share));
            let [provider, test, arg, memory] =
                ["provider", "test", "arg", "memory"].map(|name| text(&result[name]));
            let figure = format!("{} {}", result["value"], text(&result["unit"]));
            [provider, test, arg, memory, figure, share.unwrap_or_default()]
        };
        let heading =
            ["provider", "test", "bytes", "memory", "result", "of line rate"].map(str::to_owned);
        let mut summary = crate::table::align(
            "",
            [heading].into_iter().chain(self.list("results").iter().map(row)),
        )?;
        for failure in self.list("failures") {
            summary += &format!("FAILED: {}\n", text(failure));
        }
        let passed = self.list("checks").len();
        Ok(summary + &format!("{passed} checks passed. The report is in {}\n", self.path.display()))
    }
}
