"""ckptwrap run --state checkpoints -- python with_lightning.py"""

import os

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

LAST = "checkpoints/last.ckpt"


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Linear(32, 1))

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)

    def on_train_epoch_start(self):
        # Lightning does not save random state, so each epoch is seeded by its number.
        torch.manual_seed(self.current_epoch)


lightning.seed_everything(0)
x = torch.randn(512, 4)
data = TensorDataset(x, x.sum(1, keepdim=True))
order = DistributedSampler(data, num_replicas=1, rank=0)  # it shuffles by the epoch's number
loader = DataLoader(data, batch_size=8, sampler=order, generator=torch.Generator())
model = Regression()
trainer = lightning.Trainer(
    max_epochs=40,
    callbacks=[ModelCheckpoint("checkpoints", "last", enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader, ckpt_path=LAST if os.path.exists(LAST) else None)
torch.save(model.state_dict(), "weights.pt")
