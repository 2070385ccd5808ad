import Lean.Elab.Tactic.Basic

open Lean Elab Tactic

namespace Prime

/-- Written in Rust. `export` lets the interpreter find the function without a compiled wrapper. -/
@[extern "prime_nth", export prime_nth] opaque nth (index : Nat) : Nat

/-- `use_prime i` offers the prime with index `i` as the witness of an existential. -/
syntax (name := usePrime) "use_prime " num : tactic

@[tactic usePrime] def evalUsePrime : Tactic := fun stx => do
  let prime := Syntax.mkNatLit (nth stx[1].toNat)
  evalTactic (← `(tactic| exists $prime))

end Prime

theorem small : ∃ p, 10 < p := by use_prime 4

theorem large : ∃ p, 1000000000000 < p := by use_prime 1000000000000000
