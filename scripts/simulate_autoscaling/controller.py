"""What Serve's controller does for one fleet: it collects reports, and calls the policy through Ray's own wrapper."""

from collections import deque
from typing import Any

from ray.serve._private.autoscaling_state import _resolve_policy_callable
from ray.serve._private.common import DeploymentID, ReplicaID, TimeStampedValue
from ray.serve.autoscaling_policy import _apply_autoscaling_config
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from engine.scheduling.load import Load

DEPLOYMENT = DeploymentID("Scheduler")


class Controller:
    def __init__(self, config: AutoscalingConfig, target: int) -> None:
        self.target = target
        self._config = config
        self._policy = _apply_autoscaling_config(_resolve_policy_callable(config.policy))
        self._state: dict[str, Any] = {}
        self._counts: deque[float] = deque(maxlen=round(config.look_back_period_s / config.metrics_interval_s))

    def decide(self, now: float, running: int, requests: float, loads: dict[ReplicaID, Load]) -> int:
        """Call once every `metrics_interval_s`. Ray's delays read `time.time`, which the caller must make `now`."""
        self._counts.append(requests)
        fewest, most = self._config.min_replicas, self._config.max_replicas
        context = AutoscalingContext(
            deployment_id=DEPLOYMENT,
            deployment_name=DEPLOYMENT.name,
            app_name=DEPLOYMENT.app_name,
            current_num_replicas=running,
            target_num_replicas=self.target,
            running_replicas=list(loads),
            total_num_requests=sum(self._counts) / len(self._counts),
            total_queued_requests=0 if running else requests,
            aggregated_metrics=None,
            raw_metrics=lambda: {
                name: {replica: [TimeStampedValue(now, load[field])] for replica, load in loads.items()}
                for field, name in enumerate(Load._fields)
            },
            capacity_adjusted_min_replicas=fewest,
            capacity_adjusted_max_replicas=most,
            policy_state=self._state,
            last_scale_up_time=None,
            last_scale_down_time=None,
            current_time=now,
            config=self._config,
        )
        wanted, self._state = self._policy(context)
        self.target = min(max(wanted, fewest), most)
        return self.target
