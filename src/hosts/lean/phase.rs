//! Which part of Lean's work a thread is in, told by the functions on its stack.

use crate::report::Frame;

/// Each phase, and how the names of the functions that enter it begin.
const PHASES: [(&str, &str); 9] = [
    (
        "kernel",
        "lean::environment::add lean::type_checker:: lean_add_decl lean_elab_add_decl \
         lean_kernel_check lean_kernel_is_def_eq lean_kernel_whnf",
    ),
    (
        "compiler",
        "Lean.compileDecl Lean.Compiler.LCNF.main Lean.Compiler.LCNF.PassManager.run \
         Lean.IR.compile lean_compile_decl",
    ),
    ("import", "Lean.importModules Lean.finalizeImport"),
    ("writing the module", "Lean.writeModule"),
    (
        "printing a message",
        "Lean.MessageData.format Lean.MessageData.toString Lean.Message.toString \
         Lean.Widget.msgToInteractive",
    ),
    ("parser", "Lean.Parser.parseCommand"),
    ("linter", "Lean.Elab.Command.runLinters"),
    ("tactic", "Lean.Elab.Tactic.evalTactic"),
    ("elaboration", "Lean.Elab.Command.elabCommand Lean.Elab.Term.elabTerm"),
];

/// The innermost phase. `frames` have their Lean names.
pub(super) fn of(frames: &[Frame]) -> Option<&'static str> {
    let proved = frames.iter().filter(|frame| !frame.guess);
    proved.filter_map(|frame| frame.function.as_deref()).find_map(|name| {
        let enters = |starts: &str| starts.split(' ').any(|start| name.starts_with(start));
        PHASES.iter().find(|(_, starts)| enters(starts)).map(|&(phase, _)| phase)
    })
}
