"""Runs launch_train.py as an Estimator would, and stops it when its ReLUs have died."""

from pathlib import Path

from smdebug_lite.debugger import DebuggerHookConfig, ProfilerRule, Rule, launch, rule_configs


def main() -> None:
    job = launch(
        Path(__file__).with_name("launch_train.py"),
        debugger_hook_config=DebuggerHookConfig(hook_parameters={"save_interval": "50"}),
        rules=[
            Rule.sagemaker(rule_configs.dead_relu(), actions=rule_configs.StopTraining()),
            Rule.sagemaker(rule_configs.exploding_tensor()),
            ProfilerRule.sagemaker(rule_configs.OverallFrameworkMetrics()),
        ],
    )
    job.wait()
    print(f"{job.status} with {len(job.trial.steps())} saved steps. The run is in {job.out_dir}.")
    for finding in job.findings:
        print(finding)


if __name__ == "__main__":
    main()
