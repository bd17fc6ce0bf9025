"""The rule that ends a timed run. The peers have it in peers/lesson.py."""

import hpcrl


class Confirmed(hpcrl.Callback):
    """Stops once two evaluations in a row meet the goal. Each plays new episodes, so one lucky draw fails."""

    def __init__(self, goal):
        self.goal = goal

    def on_evaluation(self, run, result):
        is_met = result["return"] >= self.goal
        if is_met and run.state.get("was_met"):
            run.stop("the score is confirmed")
        run.state["was_met"] = is_met
