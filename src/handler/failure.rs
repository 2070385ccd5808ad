//! The ways in which the reporter can end.

// Exit statuses. Success is not 0, which a process that went astray might give.
pub(crate) const EXIT_DONE: i32 = 80;
pub(crate) const EXIT_CRASHED: i32 = 81;
pub(crate) const EXIT_UNABLE: i32 = 82;

/// Why the reporter left no finished report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    NoProcess,
    NoDescriptors,
    NoMemory,
    Valgrind,
    Crashed,
    Killed,
    Late,
    NoDirectory,
}

impl Failure {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoProcess => "no new process could be started for the reporter",
            Self::NoDescriptors => "the hard limit on descriptors is too low for the reporter",
            Self::NoMemory => "too little memory was left for the reporter",
            Self::Valgrind => "the reporter cannot be started under valgrind",
            Self::Crashed => "the reporter crashed",
            Self::Killed => "the reporter was killed",
            Self::Late => "the reporter missed its deadline",
            Self::NoDirectory => "no directory could be written",
        }
    }
}
