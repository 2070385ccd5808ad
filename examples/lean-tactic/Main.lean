import Runaway.Basic

open Runaway

def main (args : List String) : IO Unit :=
  IO.println <| if args = ["grow"] then grow #[args.length] else descend args.length
