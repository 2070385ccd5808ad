//! What a rule reads, what it concludes, and how the table is applied.

use super::rules::RULES;
use crate::process::Address;
use crate::report::abort::FailedCheck;
use crate::report::{
    Frame, Instruction, Kind, Language, Missing, Pattern, Report, WrittenBy, is_guest_code,
    lead_index,
};

/// What the rules look at.
pub(super) struct Crash<'a> {
    pub report: &'a Report,
    /// Those of the crashed thread.
    pub frames: &'a [Frame],
    /// The frame that the head leads with.
    pub lead: Option<&'a Frame>,
    pub check: Option<FailedCheck>,
    /// The address that faulted.
    pub address: Option<Address>,
}

/// A row of the table.
pub(super) struct Rule {
    pub when: fn(&Crash<'_>) -> bool,
    pub then: fn(&Crash<'_>) -> Diagnosis,
}

pub(super) struct Diagnosis {
    /// What the evidence shows beyond the report's message. It goes on the line below that.
    pub cause: Option<String>,
    /// One line or two.
    pub advice: Vec<String>,
    /// The user's code on this stack is a bystander, so the head does not lead with it.
    pub leads_with_innermost: bool,
}

#[inline(never)]
pub(super) fn advise(advice: impl Into<String>) -> Diagnosis {
    Diagnosis { cause: None, advice: vec![advice.into()], leads_with_innermost: false }
}

impl Diagnosis {
    #[inline(never)]
    pub fn because(self, cause: impl Into<String>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    #[inline(never)]
    pub fn then(mut self, advice: impl Into<String>) -> Self {
        self.advice.push(advice.into());
        self
    }

    pub fn in_innermost_frame(self) -> Self {
        Self { leads_with_innermost: true, ..self }
    }

    /// The conclusion of the first rule that applies.
    pub fn of(report: &Report) -> Self {
        let crash = Crash::of(report);
        if report.written_by == WrittenBy::Handler
            && crash.lead.is_none_or(|it| it.function.is_none())
        {
            return advise("Run `lastgasp show` on this report to name its frames.");
        }
        let mut found = match RULES.iter().find(|rule| (rule.when)(&crash)) {
            Some(rule) => (rule.then)(&crash),
            None => advise("The evidence does not decide the cause. Start from the stack below."),
        };
        let lacks_line =
            |f: &&Frame| f.own_code && f.language == Language::Native && f.line.is_none();
        if let Some(module) = crash.lead.filter(lacks_line).and_then(|it| it.module.as_ref()) {
            found.advice.push(format!(
                "For a file and line, give `lastgasp show --symbols DIR` the debug info of {module}."
            ));
        }
        found.advice.truncate(2);
        found
    }
}

impl<'a> Crash<'a> {
    fn of(report: &'a Report) -> Self {
        let frames = report.blamed_frames();
        Self {
            report,
            frames,
            lead: lead_index(frames).map(|lead| &frames[lead]),
            check: FailedCheck::of(report),
            address: report.signal.as_ref().and_then(|signal| signal.address),
        }
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.report.kind == kind
    }

    /// A bad access by an instruction, as opposed to a signal that was sent.
    pub fn is_memory_fault(&self) -> bool {
        (self.is(Kind::Segfault) || self.is(Kind::BusError)) && !self.was_sent()
    }

    /// The library that was written over, if the fault is where that would put it: in code that is
    /// in no module, or in the loader.
    pub fn overwritten_library(&self) -> Option<&'a str> {
        let module = self.frames.first()?.module.as_deref();
        module.is_none_or(|name| name.starts_with("ld-")).then_some(())?;
        self.report.missing.iter().find_map(|entry| match entry {
            Missing::OverwrittenLibrary { path } => Some(path.as_str()),
            _ => None,
        })
    }

    pub fn is_under(&self, host: &str) -> bool {
        self.report.hosts.iter().any(|found| found.name == host)
    }

    /// What a host said of the crashed thread.
    pub fn fact(&self, name: &str) -> Option<&'a str> {
        let facts = &self.report.crashed_thread()?.facts;
        facts.iter().find(|fact| fact.name == name).map(|fact| fact.value.as_str())
    }

    /// `si_code` is at most zero when a process sent the signal, not the CPU.
    pub fn was_sent(&self) -> bool {
        self.report.signal.as_ref().is_some_and(|it| it.code <= 0 && it.address.is_none())
    }

    /// The memory is mapped, but not for this use (`SEGV_ACCERR`).
    pub fn is_protected(&self) -> bool {
        self.is(Kind::Segfault) && self.report.signal.as_ref().is_some_and(|it| it.code == 2)
    }

    pub fn aborted_itself(&self) -> bool {
        self.is(Kind::Abort) && !self.says("SIGABRT sent by ")
    }

    pub fn says(&self, words: &str) -> bool {
        self.report.message.contains(words)
    }

    pub fn instruction(&self, test: impl FnOnce(&Instruction) -> bool) -> bool {
        self.report.instruction.as_ref().is_some_and(test)
    }

    /// In the user's code, that is. In the runtime's it only shows that memory was damaged earlier.
    pub fn pointer_looks(&self, pattern: Pattern) -> bool {
        self.instruction(|it| it.pattern == Some(pattern)) && !self.is_in_runtime()
    }

    /// The id of another thread that is inside the C library's `exit`.
    pub fn exiting_thread(&self) -> Option<u64> {
        let is_exit = |frame: &Frame| {
            let name = frame.function.as_deref().unwrap_or_default();
            matches!(name, "exit" | "__GI_exit" | "__run_exit_handlers") && frame.machinery
        };
        let mut others = self.report.threads.iter().filter(|thread| !thread.crashed);
        others.find(|thread| thread.frames.iter().any(is_exit)).map(|thread| thread.id)
    }

    pub fn is_bad_jump(&self) -> bool {
        self.address.is_some() && self.frames.first().is_some_and(|top| top.address == self.address)
    }

    pub fn leads_with(&self, language: Language) -> bool {
        self.lead.is_some_and(|frame| frame.language == language)
    }

    /// Under a host, with no native code of the user's or a dependency's on the stack.
    #[inline(never)]
    pub fn is_in_runtime(&self) -> bool {
        !self.report.hosts.is_empty() && !self.frames.iter().any(is_guest_code)
    }
}
