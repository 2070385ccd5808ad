//! Medians with their spread, and the Markdown tables that hold them.

use std::fmt::{self, Display};

use crate::setup::Handler;

/// A median, between its quartiles.
#[derive(Clone, Copy)]
pub struct Figure {
    pub median: f64,
    low: f64,
    high: f64,
}

impl Figure {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (last, quarter) = (values.len() - 1, values.len() / 4);
        Self {
            median: values[values.len() / 2],
            low: values[quarter],
            high: values[last - quarter],
        }
    }

    /// What is left after the baseline's median.
    pub fn above(self, baseline: Self) -> Self {
        let [median, low, high] =
            [self.median, self.low, self.high].map(|value| value - baseline.median);
        Self { median, low, high }
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median, low, high } = self;
        let digits = [100.0, 10.0].iter().filter(|&&bound| median.abs() < bound).count();
        match low == high {
            true if median.fract() == 0.0 => write!(f, "{median}"),
            true => write!(f, "{median:.digits$}"),
            false => write!(f, "{median:.digits$} ({low:.digits$} to {high:.digits$})"),
        }
    }
}

/// Each handler's results, taken in turn so that a slow minute falls on all of them.
pub struct Rounds<T>(Vec<(Handler, T)>);

impl<T> Rounds<T> {
    pub fn take(count: usize, handlers: &[Handler], run: impl Fn(Handler) -> T) -> Self {
        Self::take_each(|_| count, handlers, run)
    }

    /// With each handler's own count of turns.
    pub fn take_each(
        count: impl Fn(Handler) -> usize,
        handlers: &[Handler],
        run: impl Fn(Handler) -> T,
    ) -> Self {
        let (count, rounds) = (&count, handlers.iter().map(|&it| count(it)).max().unwrap_or(0));
        let turns =
            (0..rounds).flat_map(|round| handlers.iter().filter(move |&&it| round < count(it)));
        Self(turns.map(|&handler| (handler, run(handler))).collect())
    }

    pub fn figure(&self, handler: Handler, value: impl Fn(&T) -> f64) -> Figure {
        Figure::of(
            self.0.iter().filter(|(whose, _)| *whose == handler).map(|(_, result)| value(result)),
        )
    }

    /// Beyond the figure with no handler.
    pub fn added(&self, handler: Handler, value: impl Fn(&T) -> f64) -> Figure {
        self.figure(handler, &value).above(self.figure(Handler::None, &value))
    }
}

/// One column for each handler.
pub struct Table<'a>(&'a [Handler]);

impl<'a> Table<'a> {
    pub fn start(title: &str, handlers: &'a [Handler]) -> Self {
        let table = Self(handlers);
        println!();
        table.row(title, Handler::name);
        println!("|{}", "---|".repeat(handlers.len() + 1));
        table
    }

    pub fn row<T: Display>(&self, name: &str, cell: impl Fn(Handler) -> T) {
        let cells: Vec<_> = self.0.iter().map(|&handler| cell(handler).to_string()).collect();
        println!("| {name} | {} |", cells.join(" | "));
    }
}

/// lastgasp's figures against their limits.
#[derive(Default)]
pub struct Targets(Vec<String>);

impl Targets {
    pub fn check(&mut self, what: &str, measured: f64, limit: f64) {
        let verdict = if measured <= limit { "met" } else { "**missed**" };
        let digits = if limit < 10.0 { 2 } else { 0 };
        self.0.push(format!("| {what} | {limit} | {measured:.digits$} | {verdict} |"));
    }

    pub fn print(&self) {
        println!("\n| Target | At most | Measured | |\n|---|---|---|---|\n{}", self.0.join("\n"));
    }
}
