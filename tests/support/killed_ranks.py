"""Jobs of several processes under the Trainer and accelerate, and a supervisor that kills them.

Usage: python killed_ranks.py FOLDER CHECK...  It imports the frameworks once, and forks the ranks.
"""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor

import tensorstore_ckpt as tc
from support import ROOT, assert_same
from support.killed_trainer import make_trainer, outcome, save_llama, texts
from tensorstore_ckpt.format.tree import map_tree
from tensorstore_ckpt.integrations.accelerate import TensorstoreAccelerator
from tensorstore_ckpt.integrations.transformers import TensorstoreMixin, from_pretrained

sys.path.append(str(ROOT))
from tools.gloo_ranks import on_ranks


def as_launched(rank, job, *arguments):
    size = dist.get_world_size()
    if size == 1:
        dist.destroy_process_group()
    else:
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    warnings.simplefilter("error", tc.CheckpointWarning)
    return job(*arguments)


def launch(size, job, *arguments, **options):
    return on_ranks(size, as_launched, partial(job, **options), *arguments, start_method="fork")


def own_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def plain(state):
    """Whole tensors as bytes, which can be sent to the supervisor."""
    return tc.dumps(map_tree(lambda _, leaf: leaf.full_tensor() if isinstance(leaf, DTensor) else leaf, state))


def allow_fsdp_on_the_cpu():
    """accelerate takes its FSDP path only for accelerators, though FSDP2 and that path run on gloo."""
    start = accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    accelerate.state.AcceleratorState.__init__ = with_fsdp


class Killer:
    """Ends one rank, a moment after a step."""

    def __init__(self, step, rank=0, delay=0.0):
        self.step, self.rank, self.delay = step, rank, delay

    def after(self, step):
        if own_rank() == self.rank and step == self.step:
            threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if own_rank() == self.rank and step == self.step + 2:  # It must not finish first.
            time.sleep(60)


def killed_and_resumed(size, job, folder, steps, **options):
    """What each rank ends with. The job is killed once after each of `steps`."""
    chance = random.Random(str(folder).rpartition("/")[2])
    for number, step in enumerate(steps):
        try:
            ends = launch(size, job, folder, killer=Killer(step, number % size, chance.uniform(0, 0.02)), **options)
        except RuntimeError as error:  # Of the rank that was left.
            assert "Connection" in str(error) or "Lost contact" in str(error), error  # noqa: PT017
        else:
            assert ends == [-signal.SIGKILL] * size
    ends = launch(size, job, folder, **options)
    assert all(end["start"] > 0 for end in ends)
    return ends


def assert_same_ends(found, expected):
    for ours, stock in zip(found, expected, strict=True):
        assert_same(tc.loads(ours["state"]), tc.loads(stock["state"]))


class Watcher(transformers.TrainerCallback):
    logs_alone = True

    def __init__(self, killer=None, sigterm_at=None):
        self.killer, self.sigterm_at, self.saved = killer, sigterm_at, []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.start, self.restored = state.global_step, plain({"model": model.state_dict(), **optimizer.state_dict()})

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.sigterm_at and own_rank() == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if self.logs_alone and own_rank() == 0 and state.global_step == 2:
            self.trainer.log({"on one rank": 1.0})

    def on_step_end(self, args, state, control, **_):
        if self.killer:
            self.killer.after(state.global_step)

    def on_save(self, args, state, control, **_):
        if os.path.isdir(args.output_dir) and "stock" not in args.output_dir:
            assert tc.verify(f"{args.output_dir}/step-{state.global_step:08}.tsckpt").ok
        self.saved.append(state.global_step)
        if dist.is_initialized():
            dist.barrier()


def trainer_job(folder, layout, lora=False, options=None, killer=None, sigterm_at=None, resume=True, **arguments):
    if layout == "fsdp":
        allow_fsdp_on_the_cpu()
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2}}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM.from_pretrained(BASE)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_dropout=0.2))
    watcher = Watcher(killer, sigterm_at)
    arguments = {"max_steps": 11, "gradient_accumulation_steps": 2, "save_total_limit": 2} | arguments
    watcher.trainer = trainer = make_trainer(folder, options, model, [watcher], **arguments)
    transformers.set_seed(own_rank())  # So that each rank's random state matters.
    trainer.train(resume_from_checkpoint=resume)
    ended = outcome(trainer)
    for group in ended["optimizer"]["param_groups"]:
        group["betas"] = tuple(group["betas"])  # The stock Trainer's FSDP checkpoints make it a list.
    state = plain(ended)
    return {"state": state, "start": watcher.start, "restored": watcher.restored, "saved": watcher.saved}


STOCK = {"stock": True, "resume": None, "save_strategy": "no"}


def check_trainer(folder, size=2, kills=(4, 8), **setup):
    expected = launch(size, trainer_job, folder / "stock", **setup | STOCK)
    found = killed_and_resumed(size, trainer_job, folder / "run", kills, options={"background": True}, **setup)
    assert_same_ends(found, expected)
    assert found[0]["saved"] == list(range(found[0]["start"] + 1, 12))
    run = tc.CheckpointManager(folder / "run", readonly=True)
    assert run.steps == [10, 11]
    assert {record.step: record.metrics for record in run.history}[9].keys() >= {"loss"}
    trained, loaded = tc.loads(expected[0]["state"])["model"], from_pretrained(folder / "run").state_dict()
    assert_same(dict(loaded), dict(trained))
    if setup.get("lora"):
        with tc.open(folder / "run") as step:
            assert not [name for name in step if "mlp" in name or "base_layer" in name]


def check_other_ranks(folder, layouts=((2, "fsdp"), (1, "ddp"), (3, "fsdp"))):
    def resumed(*arguments, **options):
        with (
            pytest.warns(tc.CheckpointWarning, match="will not repeat")
            if own_rank() == 0
            else warnings.catch_warnings()
        ):
            return trainer_job(*arguments, **options)

    before = None
    for number, (size, layout) in enumerate(layouts):
        end = launch(size, resumed if before else trainer_job, folder, layout=layout, max_steps=4 * number + 4)[-1]
        assert (end["start"], end["saved"][-1]) == (4 * number, 4 * number + 4)
        if before:
            restored = tc.loads(end["restored"])
            assert_same(dict(restored["model"]), dict(before["model"]))
            assert_same(restored["state"], before["optimizer"]["state"])
        before = tc.loads(end["state"])


def check_sigterm_and_best(folder, trim_older_to=None, **setup):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    setup |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 8}
    setup["evaluation"] = texts(22)  # So that the loss falls, and the highest is not the last.
    expected = launch(2, trainer_job, folder / "stock", **setup, **STOCK)
    options = {"options": {"handle_sigterm": True, "background": True, "trim_older_to": trim_older_to}}
    assert launch(2, trainer_job, folder / "run", sigterm_at=5, **options, **setup, **best)[0]["saved"] == [2, 4, 5]
    found = launch(2, trainer_job, folder / "run", **options, **setup, **best)
    run = tc.CheckpointManager(folder / "run", readonly=True)
    ours, stock = (tc.loads(ends[1]["state"]) for ends in (found, expected))
    assert (
        run.best_step == max((entry["eval_loss"], entry["step"]) for entry in stock["log"] if "eval_loss" in entry)[1]
    )
    assert run.best_step < 8
    assert ("optimizer" in run.load(run.best_step)) == (trim_older_to is None)
    assert_same(dict(ours.pop("model")), dict(from_pretrained(run.path(run.best_step)).state_dict()))
    assert_same(ours, {name: value for name, value in stock.items() if name != "model"})


def check_switching(folder, **setup):
    """From a stock checkpoint within an epoch. The stock Trainer cannot replay a collator that draws numbers."""
    setup["collator"] = transformers.default_data_collator
    setup["data"] = [{"input_ids": row, "labels": row} for row in torch.arange(132).reshape(22, 6) % 47]
    setup |= {"eval_strategy": "no", "logging_steps": 1}
    expected = launch(2, trainer_job, folder / "stock", **setup, stock=True, resume=None, save_total_limit=None)
    found = launch(2, trainer_job, folder / "run", **setup, resume=folder / "stock/checkpoint-4")
    assert found[0]["start"] == 4
    assert_same_ends(found, expected)


def check_dispatching(folder):
    """The first rank reads the batches of all."""
    setup = {"layout": "ddp", "accelerator_config": {"dispatch_batches": True}, "max_steps": 3, "eval_strategy": "no"}
    expected = launch(2, trainer_job, folder / "first", **setup)
    found = launch(2, trainer_job, folder / "second", **setup, resume=folder / "first/step-00000002.tsckpt")
    assert found[0]["start"] == 2
    assert_same_ends(found, expected)


def check_sampler_generator(folder):
    """accelerate gives the sampler a generator of its own. These steps lie within epochs and at their ends."""
    setup = {"layout": "ddp", "accelerator_config": {"use_seedable_sampler": False}, "eval_strategy": "no"}
    setup |= {"max_steps": 7, "save_total_limit": None}
    expected = launch(2, trainer_job, folder / "first", **setup)
    for step in range(3, 7):
        start = folder / f"first/step-{step:08d}.tsckpt"
        assert_same_ends(launch(2, trainer_job, folder / str(step), **setup, resume=start), expected)


def check_bucket(folder):
    os.chdir(folder)
    url, setup = os.environ["RUN_URL"], {"layout": "fsdp"}
    found = killed_and_resumed(2, trainer_job, url, [6], options={"background": True}, **setup)
    assert_same_ends(found, launch(2, trainer_job, folder / "stock", **setup | STOCK))


def trl_job(folder, kind, stock=False, killer=None):
    import datasets
    import trl

    words = {word: number for number, word in enumerate(["<e>", *"abcdefgh"])}
    tokenizer = transformers.BertTokenizer(words, eos_token="<e>", pad_token="<e>", unk_token="<e>")
    columns = ("prompt", "completion") if kind == "SFT" else ("prompt", "chosen", "rejected")
    rows = [{name: f" {'abcdefgh'[(n + at) % 8]} b" for at, name in enumerate(columns)} for n in range(12)]
    settings = {"max_steps": 8, "per_device_train_batch_size": 2, "save_steps": 1, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
    trainer_class, watcher = getattr(trl, f"{kind}Trainer"), Watcher(killer)
    transformers.set_seed(0)
    watcher.trainer = trainer = (trainer_class if stock else type("Ours", (TensorstoreMixin, trainer_class), {}))(
        str(BASE),
        args=getattr(trl, f"{kind}Config")(str(folder), **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.2),
        callbacks=[watcher],
    )
    watcher.logs_alone = False  # TRL's own log gathers from all ranks.
    trainer.train(resume_from_checkpoint=not stock)
    return {"state": plain(outcome(trainer)), "start": watcher.start}


def check_trl(folder, size, kind):
    import trl

    getattr(trl, f"{kind}Trainer")  # Imported once here, and not in every rank.
    found = killed_and_resumed(size, trl_job, folder / "run", [5], kind=kind)
    assert_same_ends(found, launch(size, trl_job, folder / "stock", kind=kind, stock=True))


def hooked_job(folder):
    def keep_half_weights(models, weights, _):
        if accelerator.is_main_process:
            weights[:] = [{"weight": each["weight"].half()} for each in weights[1:]]

    accelerator = TensorstoreAccelerator(cpu=True)
    models = accelerator.prepare(*(torch.nn.Linear(3, 3) for _ in range(3)))
    expected = [{"weight": model.module.weight.detach().half()} for model in models[1:]]
    accelerator.register_save_state_pre_hook(keep_half_weights)
    accelerator.register_load_state_pre_hook(lambda models, _: models.pop(0))
    assert_same(tc.load(accelerator.save_state(folder))["models"], expected)
    accelerator.load_state(folder, strict=False)
    assert_same([{"weight": model.module.weight.detach()} for model in models[1:]], map_tree(as_float, expected))


def as_float(_, tensor):
    return tensor.float()


def check_hook_of_the_main_process(folder):
    assert launch(2, hooked_job, folder) == [None, None]


def seeded_by_rank_job(folder, resume):
    seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator = TensorstoreAccelerator(cpu=True, dataloader_config=seedable)
    torch.manual_seed(own_rank() + 2 * resume)
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(16), shuffle=True))
    if resume:
        accelerator.load_state(folder)
    else:
        list(loader)
        accelerator.save_state(folder)
    return [batch.item() for batch in loader]


def check_sampler_seeds(folder):
    expected = launch(2, seeded_by_rank_job, folder, False)
    assert [len(order) for order in expected] == [8, 8]
    assert launch(2, seeded_by_rank_job, folder, True) == expected


def accelerate_job(folder, layout="ddp", way="stock", killer=None):
    """Its loop is that of accelerate's examples. The hook saves at the end of an epoch, as `save_state` does."""
    settings = {"cpu": True, "gradient_accumulation_steps": 2}
    if layout == "fsdp":
        allow_fsdp_on_the_cpu()
        settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    if way == "save_state":
        project = accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = TensorstoreAccelerator(
            **settings, project_config=project, checkpoint_options={"background": True}
        )
    else:
        accelerator = accelerate.Accelerator(**settings)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(13, 7), torch.nn.Dropout(0.3), torch.nn.Linear(7, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    shuffling = torch.Generator().manual_seed(1) if way == "hook" or folder.name == "stock for hook" else None
    loader = torch.utils.data.DataLoader(torch.randn(16, 13), batch_size=2, shuffle=True, generator=shuffling)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    torch.manual_seed(own_rank())
    start, updates = 0, len(loader) // 2
    if way == "hook":
        group = dist.group.WORLD if dist.is_initialized() else None
        run = tc.CheckpointManager(folder, every=updates, process_group=group)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "shuffling": shuffling}
        hook = tc.StepHook(run, after=scheduler, **objects)
        start = hook.step // updates
    elif way == "save_state":
        try:
            accelerator.load_state()
        except tc.NotFoundError:
            assert killer
        start = accelerator.save_iteration
    for epoch in range(start, 12):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if way == "save_state":
            accelerator.save_state()
        if killer:
            killer.after(epoch)
    state = plain(tc.capture(model=model, optimizer=optimizer, scheduler=scheduler)["model"] | {"rng": torch.rand(1)})
    if way == "hook":
        assert hook.step == 12 * updates
    accelerator.end_training()
    return {"state": state, "start": start}


def check_accelerate(folder, size=2, layout="ddp", way="save_state"):
    expected = launch(size, accelerate_job, folder / f"stock for {way}", layout=layout)
    assert_same_ends(killed_and_resumed(size, accelerate_job, folder / "run", (3, 7), layout=layout, way=way), expected)
    if way == "save_state":
        assert tc.CheckpointManager(folder / "run/checkpoints", readonly=True).steps == [10, 11]


def check_launcher(folder, launcher):
    """The same job under the launcher itself. It runs this file again, on each rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *launcher.format(port=port).split(), __file__, folder, "--rank"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    assert subprocess.run([*command, "kill"], env=environment, timeout=200).returncode
    subprocess.run(command, env=environment, timeout=200, check=True)
    found = [tc.load(folder / f"end {rank}") for rank in range(2)]
    assert found[0]["start"] >= 4
    assert_same_ends(found, launch(2, trainer_job, folder / "stock", layout="ddp", **STOCK))


def launched_rank(folder, killed):
    accelerate.PartialState(cpu=True)
    end = trainer_job(folder / "run", "ddp", options={"background": True}, killer=Killer(6) if killed else None)
    tc.save(end, folder / f"end {own_rank()}")


TORCHRUN = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
ACCELERATE_LAUNCH = (
    "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
)
CHECKS = {
    "ddp": partial(check_trainer, layout="ddp"),
    "fsdp": partial(check_trainer, layout="fsdp"),
    "fsdp lora": partial(check_trainer, layout="fsdp", lora=True, kills=(5,)),
    "other ranks": check_other_ranks,
    "dispatching": check_dispatching,
    "fsdp sigterm": partial(check_sigterm_and_best, layout="fsdp"),
    "accelerate": check_accelerate,
    "sampler generator": check_sampler_generator,
    "sampler seeds": check_sampler_seeds,
    "accelerate alone": partial(check_accelerate, size=1),
    "fsdp hook": partial(check_accelerate, layout="fsdp", way="hook"),
    "sft": partial(check_trl, size=2, kind="SFT"),
    "sft alone": partial(check_trl, size=1, kind="SFT"),
    "dpo": partial(check_trl, size=2, kind="DPO"),
    "dpo alone": partial(check_trl, size=1, kind="DPO"),
    "ddp lora": partial(check_trainer, layout="ddp", lora=True),
    "lora alone": partial(check_trainer, layout="ddp", lora=True, size=1),
    "ddp on 3": partial(check_trainer, layout="ddp", size=3),
    "fsdp on 3": partial(check_trainer, layout="fsdp", size=3),
    "ddp to fsdp": partial(check_other_ranks, layouts=((1, "ddp"), (2, "ddp"), (4, "fsdp"), (2, "ddp"))),
    "ddp sigterm": partial(check_sigterm_and_best, layout="ddp"),
    "lora sigterm": partial(check_sigterm_and_best, layout="fsdp", lora=True),
    "fsdp trimmed": partial(check_sigterm_and_best, layout="fsdp", trim_older_to="model"),
    "lora trimmed": partial(check_sigterm_and_best, layout="fsdp", lora=True, trim_older_to="model"),
    "ddp switching": partial(check_switching, layout="ddp"),
    "fsdp switching": partial(check_switching, layout="fsdp"),
    "lora switching": partial(check_switching, layout="ddp", lora=True),
    "torchrun": partial(check_launcher, launcher=TORCHRUN),
    "accelerate launch": partial(check_launcher, launcher=ACCELERATE_LAUNCH),
    "bucket": check_bucket,
    "accelerate fsdp": partial(check_accelerate, layout="fsdp"),
    "ddp hook": partial(check_accelerate, way="hook"),
    "main process's hook": check_hook_of_the_main_process,
    "hook alone": partial(check_accelerate, way="hook", size=1),
}

if __name__ == "__main__":
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict

    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    if "--rank" in sys.argv:
        BASE = root.parent / "base"
        sys.exit(launched_rank(root, "kill" in sys.argv))
    save_llama(BASE := root / "base")
    for name in sys.argv[2:]:
        (root / name).mkdir()
        CHECKS[name](root / name)
        print("passed:", name, flush=True)
