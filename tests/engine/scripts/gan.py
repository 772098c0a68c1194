"""A GAN with manual optimisation, which learns to draw numbers around 3."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Gan(L.LightningModule):
    def __init__(self, latent=2):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator = nn.Linear(latent, 1)
        self.critic = nn.Sequential(nn.Linear(1, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))

    def forward(self, count):
        return self.generator(torch.randn(count, self.hparams.latent, device=self.device))

    def judged(self, samples, truth):
        verdicts = self.critic(samples)
        return F.binary_cross_entropy_with_logits(verdicts, torch.full_like(verdicts, truth))

    def improve(self, optimizer, name, compute_loss):
        self.toggle_optimizer(optimizer)
        loss = compute_loss()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.untoggle_optimizer(optimizer)
        self.log(name, loss, prog_bar=True)

    def training_step(self, batch):
        (real,) = batch
        for_generator, for_critic = self.optimizers()
        self.improve(for_generator, "g_loss", lambda: self.judged(self(len(real)), 1))
        fake = self(len(real)).detach()
        self.improve(for_critic, "d_loss", lambda: self.judged(real, 1) + self.judged(fake, 0))

    def configure_optimizers(self):
        parts = (self.generator, self.critic)
        return [torch.optim.Adam(part.parameters(), 0.01, (0.5, 0.9)) for part in parts], []


L.seed_everything(0)
model = Gan()
real = DataLoader(TensorDataset(torch.randn(3200, 1) + 3), 64, shuffle=True)
L.Trainer(max_epochs=12, accelerator="cpu", devices=1).fit(model, real)
error = abs(model(4000).mean().item() - 3) / 3
