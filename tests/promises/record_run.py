"""Records the runs in stored/, each with what the script itself saw in truth.json.

`python record_run.py FOLDER`; under torchrun the model is sharded. A stored run is never remade.
"""

import json
import os
import sys

import torch
import torch.distributed.fsdp

import smdebug_lite

folder, sharded = sys.argv[1], "RANK" in os.environ
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
if sharded:
    torch.distributed.init_process_group("gloo")
    torch.distributed.fsdp.fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
truth = {"loss": [], "weight": [], "gradient_l2": []}


def whole(tensor):
    return (tensor.full_tensor() if sharded else tensor).detach().double()


for steps in (range(5), range(5, 10)):
    hook = smdebug_lite.watch(
        model,
        folder,
        resume=steps[0] > 0,
        save_config=smdebug_lite.SaveConfig(save_interval=2),
        include_collections=["weights", "gradients"],
    )
    hook.get_collection("gradients").reduction_config = smdebug_lite.ReductionConfig(norms=["l2"])
    with hook:
        for step in steps:
            batch = torch.randn(3, 4)
            batch[0, 0] = float("nan") if step == 9 else 0
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            hook.save_scalar("half", step / 2)
            truth["loss"].append(loss.item())
            truth["weight"].append(whole(model[0].weight).tolist())
            truth["gradient_l2"].append(whole(model[0].weight.grad).norm().item())
            optimizer.step()

if os.environ.get("RANK", "0") == "0":
    with open(f"{folder}.truth.json", "w") as file:
        json.dump(truth, file)
