# Cases for `promtool test rules`, with a sample each minute. test_alerts.py spells them out.
#   alerts: those that the case is about
#   jobs:   each one's phases as the controller reports them; without `state`, it does not exist
#   series: further ones, of the namespace `team` and the platform `refine` unless they name others
#   firing: by minute, all of those alerts that fire, by their `run` or the labels of `by`

stalls:
  alerts: [RefineRunStalled]
  jobs:
    hangs: &running [{for: 200, state: Running}]
    slow: *running
    no-stage: *running
    no-image: [{for: 200, state: Waiting, pods: 1}]
    restarts:
      - {for: 20, state: Running}
      - {for: 3, state: Restarting}
      - {for: 1, state: Waiting}
      - {for: 100, state: Running, vain_starts: 1}
  series:
    'refine_progress_timestamp_seconds{run="hangs"}': 0+60x10 600x190
    'refine_progress_timestamp_seconds{run="slow"}': _x25 1500x24 3000x24 4500x24
    'refine_progress_timestamp_seconds{run="restarts", pod="a"}': 0+60x10 600x8 stale
    'refine_start_timestamp_seconds{run="restarts", pod="b"}': _x24 1440x100
  firing:
    29: {}
    39: {RefineRunStalled: [run="no-stage", run="no-image"]}
    42: &stalled {RefineRunStalled: [run="no-stage", run="no-image", run="hangs", run="restarts"]}
    90: *stalled

# Each has stood still on its GPUs, in a loop of restarts, with all else that can be wrong.
cancelled, finished or queued:
  alerts: &of-jobs
    - RefineRunStalled
    - RefineRestartLoop
    - RefineRunGone
    - RefineRunFailed
    - RefineGateFailed
    - RefineIdleGpus
    - RefineLossNotFinite
    - RefineCheckpointStale
    - RefineNoLearningSignal
  jobs:
    cancelled: [&sick {for: 130, state: Running, gpus: 8, vain_starts: 3}]
    finished: [*sick, {for: 100, state: Succeeded, pods: 1, gpus: 8, vain_starts: 3, exit_code: 0}]
    preempted: [*sick, {for: 100, state: Waiting, vain_starts: 3}]
    queued: [{for: 230, state: Waiting}]
  series:
    # Its pod takes a while to end.
    'refine_stage_running{run="cancelled", stage="grpo"}': 1x135 stale
    'refine_checkpoint_timestamp_seconds{run="cancelled", stage="grpo"}': 0x135 stale
    'refine_tied_groups_ratio{run="cancelled", stage="grpo"}': 1x135 stale
  firing:
    129:
      RefineRunStalled: &three [run="cancelled", run="finished", run="preempted"]
      RefineRestartLoop: *three
      RefineIdleGpus: *three
      RefineCheckpointStale: [run="cancelled"]
      RefineNoLearningSignal: [run="cancelled"]
    130: {}
    165: {}
    220: {}

a new start is clean:
  alerts: *of-jobs
  jobs:
    after-cancel: [&idle {for: 70, state: Running, gpus: 8}, {for: 1}, *idle]
    at-once: [*idle, {for: 70, state: Running, gpus: 8, submit_timestamp_seconds: 4190}]
    after-queue: [{for: 40, state: Running}, {for: 31, state: Waiting}, *idle]
    after-failure:
      - {for: 68, state: Running, gpus: 8}
      - {for: 3, state: Failed, exit_code: 1, end_timestamp_seconds: 4080}
      - {for: 15, state: Running, gpus: 8}
      - {for: 30, state: Failed, exit_code: 2, end_timestamp_seconds: 5160}
  series:
    'refine_nonfinite_loss{run="after-failure", stage="sft"}': _x67 1 stale
  firing:
    70: {RefineRunFailed: [run="after-failure"], RefineLossNotFinite: [run="after-failure"]}
    71: {}
    100: {RefineRunFailed: [run="after-failure"]}
    103: {RefineRunFailed: [run="after-failure"], RefineRunStalled: [run="after-cancel", run="at-once", run="after-queue"]}

failures:
  alerts: [RefineRunFailed, RefineGateFailed, RefineLossNotFinite]
  jobs:
    before-any-stage: [{for: 5, state: Running}, {for: 99, state: Failed, exit_code: 2, end_timestamp_seconds: 300}]
    never-started: [{for: 5, state: Waiting, pods: 1}, &failed {for: 99, state: Failed, exit_code: 1, end_timestamp_seconds: 300}]
    diverged: [{for: 5, state: Running}, *failed]
    gated: [{for: 5, state: Running}, {for: 99, state: Failed, exit_code: 3, end_timestamp_seconds: 300}]
    passed: [{for: 5, state: Running}, {for: 99, state: Succeeded, exit_code: 0, end_timestamp_seconds: 300}]
  series:
    'refine_nonfinite_loss{run="diverged", stage="sft"}': 0x3 1 stale
  firing:
    4: {}
    60:
      RefineRunFailed: [run="before-any-stage", run="never-started", run="diverged"]
      RefineGateFailed: [run="gated"]
      RefineLossNotFinite: [run="diverged"]
    70: {}

restart loops and lost pods:
  alerts: [RefineRestartLoop, RefineRunGone]
  jobs:
    loops: [{for: 5, state: Running, vain_starts: 2}, {for: 5, state: Restarting, vain_starts: 3}, {for: 50, state: Running}]
    lost: [{for: 10, state: Running}, {for: 50, state: Restarting}]
    comes-back: [{for: 10, state: Running}, {for: 20, state: Restarting}, {for: 30, state: Running}]
  firing:
    4: {}
    6: {RefineRestartLoop: [run="loops"]}
    39: {}
    41: {RefineRunGone: [run="lost"]}
  texts:
    - alertname: RefineRestartLoop
      eval_time: 6m
      exp_alerts:
        - exp_labels: {namespace: team, platform: refine, run: loops, severity: warning}
          exp_annotations:
            summary: The job loops was restarted 3 times in a row, and has stored nothing new.
            description: "`refine status` says why. It fails once it has used up its maxRestarts."

idle GPUs:
  alerts: [RefineIdleGpus]
  jobs:
    idle: &gpus [{for: 200, state: Running, gpus: 2}]
    silent: *gpus
    busy: *gpus
    bursts: *gpus
    stops: *gpus
    restarts: [{for: 40, state: Running, gpus: 2}, {for: 2, state: Restarting}, {for: 99, state: Running, gpus: 2}]
    cpu: *running
  series:
    'refine_gpu_utilization_ratio{run="idle", rank="0"}': 0.04x200
    'refine_gpu_utilization_ratio{run="idle", rank="1"}': 0.03x200
    'refine_gpu_utilization_ratio{run="busy", rank="0"}': 0.9x200
    'refine_gpu_utilization_ratio{run="bursts", rank="0"}': 0x40 1x3 0x40 1x3 0x40
    'refine_gpu_utilization_ratio{run="stops", rank="0"}': 0.9x30 0x170
  firing:
    59: {}
    62: {RefineIdleGpus: [run="idle", run="silent", run="restarts"]}
    100: {RefineIdleGpus: [run="idle", run="silent", run="restarts", run="stops"]}

a restart of the controller ends no alert, and a long outage does:
  alerts: [RefineRunStalled]
  jobs:
    hangs: [{for: 40, state: Running}, {for: 3}, {for: 17, state: Running}]
  series:
    'up{component="controller"}': 1x39 stale _ 0 1x16 stale
  firing:
    41: &hangs {RefineRunStalled: [run="hangs"]}
    44: *hangs
    70: {}

training:
  alerts: [RefineCheckpointStale, RefineNoLearningSignal]
  jobs: {bad: *running, fine: *running, next-stage: *running}
  series:
    'refine_stage_running{run="bad", stage="grpo"}': 1x200
    'refine_checkpoint_timestamp_seconds{run="bad", stage="grpo"}': 0x200
    'refine_tied_groups_ratio{run="bad", stage="grpo"}': 1x200
    'refine_stage_running{run="fine", stage="grpo"}': 1x200
    'refine_checkpoint_timestamp_seconds{run="fine", stage="grpo"}': 0x60 3600x140
    'refine_tied_groups_ratio{run="fine", stage="grpo"}': 1x20 0.5x180
    'refine_stage_running{run="next-stage", stage="sft"}': 1x5 0x195
    'refine_checkpoint_timestamp_seconds{run="next-stage", stage="sft"}': 0x200
  firing:
    25: {}
    119: {RefineNoLearningSignal: [run="bad"]}
    125: {RefineNoLearningSignal: [run="bad"], RefineCheckpointStale: [run="bad"]}

# `bad` is restarted on the way, and so changes its pod. `anew` is another job than an hour before.
reward hacking:
  alerts: [RefineRewardHacking]
  jobs:
    bad: *running
    quits: *running
    learns: *running
    worsens: *running
    anew: [{for: 70, state: Running}, {for: 2}, {for: 80, state: Running}]
  series:
    'refine_stage_running{run="bad", stage="grpo"}': 1x150
    'refine_reward{run="bad", stage="grpo", split="train", pod="a"}': 0.3+0.002x60 stale
    'refine_reward{run="bad", stage="grpo", split="train", pod="b"}': _x62 0.42+0.002x88
    'refine_accuracy_ratio{run="bad", stage="grpo", split="train"}': 0.6-0.002x150
    'refine_stage_running{run="quits", stage="grpo"}': 1x150
    'refine_reward{run="quits", stage="grpo", split="train"}': -0.6+0.002x150
    'refine_accuracy_ratio{run="quits", stage="grpo", split="train"}': 0.1x150
    'refine_give_up_ratio{run="quits", stage="grpo", split="train"}': 0+0.002x150
    'refine_stage_running{run="learns", stage="grpo"}': 1x150
    'refine_reward{run="learns", stage="grpo", split="train"}': 0.3+0.002x150
    'refine_accuracy_ratio{run="learns", stage="grpo", split="train"}': 0.3+0.002x150
    'refine_stage_running{run="worsens", stage="grpo"}': 1x150
    'refine_reward{run="worsens", stage="grpo", split="train"}': 0.6-0.002x150
    'refine_accuracy_ratio{run="worsens", stage="grpo", split="train"}': 0.6-0.002x150
    'refine_stage_running{run="anew", stage="grpo"}': 1x150
    'refine_reward{run="anew", stage="grpo", split="train"}': 0.3x70 0.6x80
    'refine_accuracy_ratio{run="anew", stage="grpo", split="train"}': 0.6x70 0.3x80
  firing:
    60: {}
    120: {RefineRewardHacking: [run="bad", run="quits"]}

# The audit answered half, and found up to 5% unfamiliar. `bad` restarts, and `few` has 1 a minute.
gateways:
  alerts: [RefineUnfamiliarTraffic, RefineAnsweredShareDrift]
  by: server
  series:
    'refine_gateway_decisions_total{server="bad", pod="a", outcome="answered"}': 0+5x50 0+5x49
    'refine_gateway_decisions_total{server="bad", pod="b", outcome="low_confidence"}': 0+2x100
    'refine_gateway_decisions_total{server="bad", pod="b", outcome="unfamiliar_question"}': 0+3x100
    'refine_gateway_decisions_total{server="harder", outcome="answered"}': 0+2x100
    'refine_gateway_decisions_total{server="harder", outcome="low_confidence"}': 0+8x100
    'refine_gateway_decisions_total{server="easier", outcome="answered"}': 0+8x100
    'refine_gateway_decisions_total{server="easier", outcome="low_confidence"}': 0+2x100
    'refine_gateway_decisions_total{server="fine", outcome="answered"}': 0+4x100
    'refine_gateway_decisions_total{server="fine", outcome="low_confidence"}': 0+5x100
    'refine_gateway_decisions_total{server="fine", outcome="unfamiliar_question"}': 0+1x100
    'refine_gateway_decisions_total{server="few", outcome="answered"}': 0x100
    'refine_gateway_decisions_total{server="few", outcome="unfamiliar_question"}': 0+1x100
    'refine_gateway_decisions_total{server="idle", outcome="answered"}': 0x100
    'refine_gateway_decisions_total{server="idle", outcome="unfamiliar_question"}': 0x100
    'refine_gateway_audited_ratio{server="bad", outcome="answered"}': 0.5x100
    'refine_gateway_audited_ratio{server="harder", outcome="answered"}': 0.5x100
    'refine_gateway_audited_ratio{server="easier", outcome="answered"}': 0.5x100
    'refine_gateway_audited_ratio{server="fine", outcome="answered"}': 0.5x100
    'refine_gateway_audited_ratio{server="few", outcome="answered"}': 0.5x100
    'refine_gateway_audited_ratio{server="idle", outcome="answered"}': 0.5x100
    'refine_gateway_unfamiliar_bound_ratio{server="bad"}': 0.05x100
    'refine_gateway_unfamiliar_bound_ratio{server="fine"}': 0.05x100
    'refine_gateway_unfamiliar_bound_ratio{server="few"}': 0.05x100
    'refine_gateway_unfamiliar_bound_ratio{server="idle"}': 0.05x100
  firing:
    15: {}
    90:
      RefineUnfamiliarTraffic: [server="bad"]
      RefineAnsweredShareDrift: [server="harder", server="easier"]
  texts:
    - alertname: RefineUnfamiliarTraffic
      eval_time: 90m
      exp_alerts:
        - exp_labels: {namespace: team, platform: refine, server: bad, severity: warning}
          exp_annotations:
            summary: The gateway bad gets more unfamiliar questions than its audit did.
            description: It declines those, but others may have changed too. Audit the model on today's questions.

# `judge` has two replicas and ten minutes to load, and `small` one and twenty. `queued` is not admitted.
targets that load, and are then replaced one by one:
  alerts: [RefineTargetDown, RefineTargetFlapping]
  by: &target component, server, pod
  jobs: {a: *running, cancelled: [{for: 20, state: Running}]}
  series:
    'up{component="minio"}': _x3 1x100
    'up{component="model", server="judge", pod="a"}': 0x9 1x20 stale
    'up{component="model", server="judge", pod="b"}': 0x9 1x31 stale
    'up{component="model", server="judge", pod="c"}': _x32 0x9 1x60
    'up{component="model", server="judge", pod="d"}': _x43 0x9 1x60
    'up{component="model", server="small", pod="e"}': 0x19 1x80
    'up{component="job", release="a", pod="a-0"}': 0x3 1x10 0 stale 0x3 1x10 0x3 1x10 0x3 1x60
    'up{component="job", release="cancelled", pod="cancelled-0"}': 1x19 0x60
  firing: {6: {}, 9: {}, 19: {}, 35: {}, 50: {}, 60: {}}

targets that are down:
  alerts: [RefineTargetDown]
  by: *target
  jobs: {a: *running}
  series:
    'up{component="minio"}': 1x9 0x50
    'up{component="model", server="judge", pod="a"}': 1x60
    'up{component="model", server="judge", pod="b"}': 0x60
    'up{component="model", server="small", pod="c"}': 0x60
    'up{component="model", server="queued", pod="d"}': _x10 0x50
    'up{component="job", release="a", pod="a-0"}': 1x9 0x50
  firing:
    14: {}
    16: {RefineTargetDown: [component="minio", &b 'component="model", server="judge", pod="b"']}
    26:
      RefineTargetDown:
        - component="minio"
        - *b
        - component="model", server="small"
        - component="model", server="queued", pod="d"
        - component="job", pod="a-0"

targets whose pods are gone:
  alerts: [RefineTargetDown]
  by: *target
  series:
    'up{component="controller"}': 1x9 stale
    'up{component="minio"}': 1x9 stale
    'up{component="model", server="judge", pod="a"}': 1x60
    'up{component="model", server="judge", pod="b"}': 1x9 stale
    # Those of other platforms do not stand in for them.
    'up{namespace="other", platform="refine", component="controller"}': 1x60
    'up{namespace="team", platform="other", component="minio"}': 1x60
  firing:
    14: {}
    26:
      RefineTargetDown:
        - component="controller"
        - component="minio"
        - component="model", server="judge"
        - component="model", server="small"

a server that keeps crashing:
  alerts: [RefineTargetFlapping]
  by: pod
  series:
    'up{component="model", server="judge", pod="a"}': 1x3 0x3 1x3 0x3 1x3 0x3 1x100
    'up{component="model", server="judge", pod="replaced"}': 1x3 0x3 1x3 0x3 1x3 0x3 stale
  firing: {15: {}, 30: {RefineTargetFlapping: [pod="a"]}, 90: {}}

# `small` has no GPU. `queued` has its first request at minute 50, and one more at 100.
idle servers:
  alerts: [RefineIdleServer]
  by: server
  series:
    'up{component="model", server="judge"}': 0x9 1x200
    'up{component="model", server="small"}': 1x200
    'up{component="model", server="queued"}': 1x200
    'http_requests_total{server="judge"}': _x80 1x120
    'http_requests_total{server="queued"}': _x50 1x49 2x100
  firing:
    65: {}
    75: {RefineIdleServer: [server="judge"]}
    81: {}
    130: {}
    150: {RefineIdleServer: [server="judge"]}

a store that is nearly full:
  alerts: [RefineStoreFilling]
  by: platform
  series:
    'refine_store_size_bytes{pod="a"}': 1000x100
    'refine_store_free_bytes{pod="a"}': 900x9 200x29 120x60
  firing: {39: {}, 60: &filling {RefineStoreFilling: [platform="refine"]}}
  texts:
    - alertname: RefineStoreFilling
      eval_time: 60m
      exp_alerts:
        - exp_labels: {namespace: team, platform: refine, severity: warning}
          exp_annotations:
            summary: "The store is filling up: 12% of its volume is free."
            description: A full store fails every job. Delete old runs, or enlarge its claim.

a store that will be full within a day:
  alerts: [RefineStoreFilling]
  by: platform
  series:
    'refine_store_size_bytes{pod="a"}': 1000x300
    'refine_store_free_bytes{pod="a"}': 600-1x300
  firing: {195: {}, 220: *filling}

# Two other platforms each have a job of the same name, which is as this one is not.
other platforms:
  alerts: [RefineRunStalled, RefineRunFailed, RefineStoreFilling]
  jobs: {hangs: *running}
  series:
    'refine_progress_timestamp_seconds{namespace="other", platform="refine", run="hangs"}': 0+60x60
    'refine_progress_timestamp_seconds{namespace="team", platform="other", run="hangs"}': 0+60x60
    'refine_job_state{namespace="other", platform="refine", run="hangs", state="Failed"}': 1x60
    'refine_job_state{namespace="team", platform="other", run="hangs", state="Failed"}': 1x60
    'refine_store_size_bytes{namespace="other", platform="refine"}': 1000x60
    'refine_store_free_bytes{namespace="other", platform="refine"}': 1x60
  firing: {20: {}, 40: *hangs}
