# expect: healthy
"""U-Net segmentation with cross-entropy plus Dice loss and a polynomial schedule."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

grid = torch.stack(torch.meshgrid(torch.arange(12), torch.arange(12), indexing="ij"))
centres, radii = 3 + 6 * torch.rand(360, 2, 1, 1), 2 + 2 * torch.rand(360, 1, 1, 1)
masks = ((grid - centres).norm(dim=1, keepdim=True) < radii).float()
images = masks + 0.7 * torch.randn_like(masks)


def conv(n_in, n_out):
    return nn.Sequential(
        nn.Conv2d(n_in, n_out, 3, padding=1), nn.GroupNorm(2, n_out), nn.ReLU(True)
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.merge = conv(1, 8), conv(8, 16), conv(16, 8)
        self.up, self.out = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        deep = self.up(self.bottom(F.max_pool2d(skip, 2)))
        return self.out(self.merge(torch.cat([skip, deep], 1)))


def dice(predicted, truth):
    return (2 * (predicted * truth).sum() + 1) / (predicted.sum() + truth.sum() + 1)


@torch.inference_mode()
def validate():
    return dice((model.eval()(images[320:]) > 0).float(), masks[320:]).item()


model = UNet()
loader = DataLoader(TensorDataset(images[:320], masks[:320]), batch_size=8, shuffle=True)
opt = torch.optim.RMSprop(model.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.PolynomialLR(opt, total_iters=4 * len(loader), power=0.9)
scores = [validate()]
for _ in range(4):
    model.train()
    for x, y in loader:
        logits = model(x)
        loss = F.binary_cross_entropy_with_logits(logits, y) + 1 - dice(logits.sigmoid(), y)
        opt.zero_grad(set_to_none=True)
        loss.backward()
        opt.step()
        schedule.step()
    scores.append(validate())
print(f"validation Dice {scores[0]:.3f} -> {scores[-1]:.3f}")
