/-! Functions that never return, each in its own way. -/

namespace Runaway

/-- Doubles an array until an allocation fails. -/
partial def grow (n : Array Nat) : Nat := grow (n.append n)

/-- Doubles a list until the kernel kills the process. -/
partial def hoard (n : List Nat) : Nat := hoard (n ++ n)

mutual
/-- Recurses through `stepDown` until the stack overflows. -/
@[noinline] partial def descend (n : Nat) : Nat := stepDown (n + 1) + 1
@[noinline] private partial def stepDown (n : Nat) : Nat := descend (n + 1) * 2
end

/-- Loops for ever in constant space. -/
partial def spin (n : Nat) : Nat := if n = 7 then n else spin ((n + 2) % 1000)

end Runaway
