import Runaway

theorem hoard_demo : True := by
  skip
  runaway hoard
