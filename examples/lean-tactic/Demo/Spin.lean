import Runaway

theorem spin_demo : True := by
  skip
  runaway spin
