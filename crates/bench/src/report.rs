//! Targets, and whether they were met.

use std::process::ExitCode;

#[derive(Default)]
pub struct Report {
    rows: Vec<String>,
    missed: bool,
}

impl Report {
    /// A figure of `None` was not measured in this run.
    pub fn at_least(&mut self, what: &str, figure: Option<f64>, target: f64) {
        self.row(what, figure.map(|figure| (figure, figure >= target)), &format!("at least {target}"));
    }

    pub fn at_most(&mut self, what: &str, figure: Option<f64>, target: f64) {
        self.row(what, figure.map(|figure| (figure, figure <= target)), &format!("at most {target}"));
    }

    fn row(&mut self, what: &str, outcome: Option<(f64, bool)>, target: &str) {
        self.missed |= outcome.is_some_and(|(_, met)| !met);
        self.rows.push(match outcome {
            Some((figure, met)) => {
                format!("| {what} | {figure:.2} | {target} | {} |", if met { "met" } else { "MISSED" })
            }
            None => format!("| {what} | | {target} | skipped |"),
        });
    }

    pub fn finish(self) -> ExitCode {
        println!("\n| Measure | Result | Target | |\n|---|---|---|---|\n{}", self.rows.join("\n"));
        ExitCode::from(u8::from(self.missed))
    }
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied().unwrap_or(f64::NAN)
}
