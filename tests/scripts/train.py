"""A PyTorch training loop with a shuffling loader, a scheduler and a saved model."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split


class Waves(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        x = torch.tensor([index / 20.0])
        return x + 0.01 * torch.randn(1), torch.sin(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x)


def main():
    torch.manual_seed(1)
    training, validation = random_split(Waves(), [80, 20])
    loader = DataLoader(training, batch_size=16, shuffle=True)
    model, criterion = Net(), nn.MSELoss()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 4)
    for epoch in range(4):
        model.train()
        for x, y in loader:
            optimiser.zero_grad()
            loss = criterion(model(x), y)
            print(epoch, loss.item())
            loss.backward()
            optimiser.step()
        scheduler.step()
        model.eval()
        for x, y in DataLoader(validation, batch_size=20):
            error = criterion(model(x), y)
        print("validation", error.item())
        torch.save(model.state_dict(), f"epoch{epoch}.pt")


main()
