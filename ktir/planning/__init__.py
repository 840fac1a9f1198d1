"""The planner's decisions, as functions of plain data that the passes gather and write back."""
