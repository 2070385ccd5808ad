import Runaway

theorem grow_demo : True := by
  skip
  runaway grow
