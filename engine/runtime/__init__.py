"""Running a `StepPlan` on one rank."""
