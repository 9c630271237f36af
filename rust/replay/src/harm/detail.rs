//! One scenario and each of its runs in full, for diagnosis.

use std::fmt;

use super::measure::Window;
use super::script::Script;
use super::trial::{Options, Played, Runs, Trial, first_tokens_on_time};
use crate::error::ReplayError;
use crate::report::{Outcome, Percentiles, Record};
use crate::workload::Intent;

/// The run is cut into this many stretches, to show when throughput was lost.
const STRETCHES: u32 = 12;

/// Displays as a page of text.
pub struct Detail {
    pub trial: Trial,
    runs: Runs,
}

impl Detail {
    pub fn run(seed: u64, options: &Options) -> Result<Self, ReplayError> {
        let runs = Runs::play(seed, options)?;
        Ok(Self { trial: runs.trial(seed), runs })
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Runs { script, off, on, with_target } = &self.runs;
        writeln!(out, "Seed {}: {}", self.trial.seed, self.trial.description)?;
        write_script(out, script)?;
        write_run(out, "Admission off", script, off)?;
        write_run(out, "Admission on", script, on)?;
        with_target.iter().try_for_each(|run| write_run(out, "With the TTFT target", script, run))
    }
}

fn write_script(out: &mut fmt::Formatter<'_>, script: &Script) -> fmt::Result {
    let (start, end) = (script.measured.start, script.measured.end);
    writeln!(out, "  measured from {start:.1} s to {end:.1} s; TTFT target {:.2} s", script.ttft_target)?;
    for (phase, mix) in script.phases.iter().zip(&script.scenario.mixes) {
        let lengths = mix.mean_lengths(&script.scenario.fleet[0]);
        write!(
            out,
            "  until {:.1} s: about {:.0} tokens in and {:.0} out; ",
            phase.end, lengths.prompt, lengths.output
        )?;
        let capacity = &phase.capacity;
        write!(
            out,
            "capacity {:.2} requests/s, {:.0} at once",
            capacity.requests_per_second, capacity.concurrency
        )?;
        if let Some(seconds) = phase.first_token_timeout {
            write!(out, "; first-token timeout {seconds:.2} s")?;
        }
        if let Some(seconds) = phase.reply_timeout.filter(|_| script.scenario.has_reply_timeouts()) {
            write!(out, "; reply timeout {seconds:.2} s")?;
        }
        writeln!(out)?;
    }
    for pause in &script.pauses {
        writeln!(out, "  replica {} pauses for {:.1?} at {:.1?}", pause.backend, pause.length, pause.at)?;
    }
    Ok(())
}

fn write_run(out: &mut fmt::Formatter<'_>, title: &str, script: &Script, run: &Played) -> fmt::Result {
    let (start, end) = (script.measured.start, script.measured.end);
    let useful = script.useful_throughput(&run.records, Window::fading(start..end));
    writeln!(out, "\n{title}: useful throughput {:.1}% of capacity", 100.0 * useful)?;
    write!(out, "  over time, %  ")?;
    let edge = |index: u32| start + (end - start) * f64::from(index) / f64::from(STRETCHES);
    for index in 0..STRETCHES {
        let window = Window::sharp(edge(index)..edge(index + 1));
        write!(out, " {:3.0}", 100.0 * script.useful_throughput(&run.records, window))?;
    }

    let is_counted = |record: &&Record| record.intent == Intent::Ordinary && record.at.as_secs_f64() >= start;
    let records: Vec<_> = run.records.iter().filter(is_counted).collect();
    let count = |is: fn(&Outcome) -> bool| records.iter().filter(|record| is(&record.outcome)).count();
    writeln!(
        out,
        "\n  requests       {} sent: {} whole, {} refused, {} left, {} failed, {} unfinished",
        records.len(),
        count(|it| matches!(it, Outcome::Completed(_))),
        count(|it| matches!(it, Outcome::Refused { .. })),
        count(|it| matches!(it, Outcome::Left)),
        count(|it| matches!(it, Outcome::Failed(_))),
        count(|it| matches!(it, Outcome::Unfinished)),
    )?;

    let served = || records.iter().filter_map(|record| Some((record, record.service?)));
    let left_after_first_token = served().filter(|(record, _)| record.outcome == Outcome::Left).count();
    let prompt: f64 = served().map(|(record, _)| f64::from(record.prompt_tokens)).sum();
    let cached: f64 = served().map(|(_, service)| f64::from(service.cached_tokens)).sum();
    let completions = || records.iter().filter_map(|record| record.completion());
    let preemptions: u32 = completions().filter_map(|completion| completion.preemptions).sum();
    writeln!(
        out,
        "  engines        {:.1}% cached, {preemptions} preemptions, {left_after_first_token} aborted while decoding",
        100.0 * cached / prompt.max(1.0)
    )?;
    writeln!(
        out,
        "  within target  {:.1}% of first tokens",
        100.0 * first_tokens_on_time(script, &run.records)
    )?;
    let first_tokens = served().map(|(record, service)| service.first_token - record.at);
    let gaps = served().filter_map(|(_, service)| {
        (service.latest_token - service.first_token).checked_div(service.output_tokens.saturating_sub(1))
    });
    for (name, times) in [
        ("first token", Percentiles::of(first_tokens)),
        ("token gap", Percentiles::of(gaps)),
        ("whole reply", Percentiles::of(completions().map(|completion| completion.last_token))),
    ] {
        if let Some(Percentiles { p50, p90, p99, max }) = times {
            writeln!(out, "  {name:<14} p50 {p50:.3}  p90 {p90:.3}  p99 {p99:.3}  max {max:.3} s")?;
        }
    }
    let ended = run.records.iter().map(|record| record.at).max().unwrap_or_default();
    for (cause, seconds) in run.gateway.wait_seconds(ended) {
        if seconds > 0.0 {
            let each = seconds / records.len() as f64;
            writeln!(out, "  waited for     {cause}: {seconds:.1} s in all, {each:.3} s a request")?;
        }
    }
    Ok(())
}
