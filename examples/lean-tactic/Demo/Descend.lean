import Runaway

theorem descend_demo : True := by
  skip
  runaway descend
