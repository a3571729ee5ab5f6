"""A residual block that PyTorch refuses to train. Try `gradsan run`, then `gradsan fix`, on this file."""

import torch
import torch.nn.functional as F
from torch import nn


class Refiner(nn.Module):
    def __init__(self, channels=16):
        super().__init__()
        self.in_conv = nn.Conv2d(3, channels, 3, padding=1)
        self.mid_conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.out_conv = nn.Conv2d(channels, 3, 3, padding=1)

    def forward(self, image):
        x = F.relu(self.in_conv(image))
        x += F.relu(self.mid_conv(x))
        return self.out_conv(x)


torch.manual_seed(0)
model = nn.Sequential(nn.BatchNorm2d(3), Refiner())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    image = torch.rand(8, 3, 32, 32)
    loss = F.mse_loss(model(image + 0.1 * torch.randn_like(image)), image)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
