import Lastgasp
import Lean.Elab.Tactic.Basic
import Runaway.Basic

open Lean Elab Tactic

namespace Runaway

/-- Runs one of the functions of `Runaway.Basic`, as a tactic with a bug might. -/
syntax (name := runaway) "runaway " ident : tactic

@[tactic runaway] def evalRunaway : Tactic := fun stx => do
  let start := (← getGoals).length
  let result ← match stx[1].getId with
    | `grow => pure (grow #[start])
    | `hoard => pure (hoard [start])
    | `descend => pure (descend start)
    | `spin => pure (spin (2 * start))
    | other => throwError "{other} is not one of grow, hoard, descend, spin"
  logInfo m!"{result}"

end Runaway
