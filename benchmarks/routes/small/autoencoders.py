"""Autoencoders and other generative models."""

import torch
from torch import nn
from torch.nn.functional import interpolate, max_pool2d, relu

from .parts import concat_features, make_float_input, make_id_input, make_mlp


def sample_latent(mean, log_variance):
    return mean + torch.randn_like(mean) * (log_variance / 2).exp()


class DecoderFirst(nn.Module):
    inputs = (make_float_input(784),)

    def __init__(self):
        super().__init__()
        self.decoder = make_mlp(16, 128, 784)
        self.encoder = make_mlp(784, 128, 16)

    def forward(self, x):
        return self.decoder(self.encoder(x))


class DeepAutoencoder(nn.Module):
    inputs = (make_float_input(784),)

    def __init__(self):
        super().__init__()
        self.encoder = make_mlp(784, 128, 64, 12, 3)
        self.decoder = make_mlp(3, 12, 64, 128, 784, final_activation=nn.Sigmoid())

    def forward(self, x):
        return self.decoder(self.encoder(x))


class Variational(nn.Module):
    inputs = (make_float_input(784),)

    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(784, 400)
        self.fc21, self.fc22 = nn.Linear(400, 20), nn.Linear(400, 20)
        self.fc3, self.fc4 = nn.Linear(20, 400), nn.Linear(400, 784)

    def forward(self, x):
        x = relu(self.fc1(x))
        return self.fc4(relu(self.fc3(sample_latent(self.fc21(x), self.fc22(x))))).sigmoid()


class ConditionalVariational(nn.Module):
    inputs = (make_float_input(784), make_float_input(10))

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(794, 512)
        self.fc_mu, self.fc_logvar = nn.Linear(512, 32), nn.Linear(512, 32)
        self.expand, self.reconstruct = nn.Linear(42, 512), nn.Linear(512, 784)

    def forward(self, x, label):
        x = relu(self.hidden(concat_features(x, label)))
        code = sample_latent(self.fc_mu(x), self.fc_logvar(x))
        return self.reconstruct(relu(self.expand(concat_features(code, label))))


class Denoiser(nn.Module):
    inputs = (make_float_input(3, 16, 16),)

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 4, 3, 2, 1)
        self.t_conv1 = nn.ConvTranspose2d(4, 16, 2, 2)
        self.t_conv2 = nn.ConvTranspose2d(16, 3, 2, 2)
        self.relu = nn.ReLU()

    def forward(self, x):
        x = self.relu(self.conv2(self.relu(self.conv1(x))))
        return self.t_conv2(self.relu(self.t_conv1(x)))


class ConvVariational(nn.Module):
    inputs = (make_float_input(3, 16, 16),)

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.Flatten()
        )
        self.mu, self.log_var = nn.Linear(1024, 24), nn.Linear(1024, 24)
        self.decoder_input = nn.Linear(24, 1024)
        self.decoder = nn.Sequential(
            nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1)
        )

    def forward(self, x):
        x = self.encoder(x)
        code = sample_latent(self.mu(x), self.log_var(x))
        return self.decoder(self.decoder_input(code).view(-1, 64, 4, 4))


class SparseDictionary(nn.Module):
    inputs = (make_float_input(64),)

    def __init__(self):
        super().__init__()
        self.W_enc = nn.Parameter(torch.zeros(64, 512))
        self.W_dec = nn.Parameter(torch.zeros(512, 64))
        self.b_enc, self.b_dec = nn.Parameter(torch.zeros(512)), nn.Parameter(torch.zeros(64))

    def forward(self, x):
        return relu((x - self.b_dec) @ self.W_enc + self.b_enc) @ self.W_dec + self.b_dec


class SequenceAutoencoder(nn.Module):
    inputs = (make_float_input(6, 5),)

    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(5, 32, batch_first=True)
        self.decoder = nn.LSTM(32, 32, batch_first=True)
        self.output_layer = nn.Linear(32, 5)

    def forward(self, x):
        code = self.encoder(x)[0][:, -1:]
        return self.output_layer(self.decoder(code.expand(-1, 6, -1))[0])


class Quantized(nn.Module):
    inputs = (make_float_input(3, 16, 16), make_id_input(8, 8))

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU())
        self.pre_quant = nn.Conv2d(32, 8, 1)
        self.codebook = nn.Embedding(128, 8)
        self.post_quant = nn.Conv2d(8, 32, 1)
        self.decoder = nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())

    def forward(self, x, nearest):
        x = self.pre_quant(self.encoder(x))
        x = x + (self.codebook(nearest).permute(0, 3, 1, 2) - x).detach()
        return self.decoder(self.post_quant(x))


class SupervisedAutoencoder(nn.Module):
    inputs = (make_float_input(100),)

    def __init__(self):
        super().__init__()
        self.enc1, self.enc2 = nn.Linear(100, 50), nn.Linear(50, 20)
        self.dec1, self.dec2 = nn.Linear(20, 50), nn.Linear(50, 100)
        self.clf = nn.Linear(20, 7)

    def forward(self, x):
        code = self.enc2(relu(self.enc1(x)))
        return self.dec2(relu(self.dec1(code))), self.clf(code)


def make_double_conv(inputs, outputs):
    first, second = nn.Conv2d(inputs, outputs, 3, 1, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class SmallUNet(nn.Module):
    inputs = (make_float_input(3, 16, 16),)

    def __init__(self):
        super().__init__()
        self.down1, self.down2 = make_double_conv(3, 16), make_double_conv(16, 32)
        self.bottom = make_double_conv(32, 64)
        self.up2, self.up1 = make_double_conv(96, 32), make_double_conv(48, 16)
        self.conv_last = nn.Conv2d(16, 5, 1)

    def forward(self, x):
        a = self.down1(x)
        b = self.down2(max_pool2d(a, 2))
        x = self.up2(concat_features(interpolate(self.bottom(max_pool2d(b, 2)), scale_factor=2), b))
        return self.conv_last(self.up1(concat_features(interpolate(x, scale_factor=2), a)))


class ConditionalGenerator(nn.Module):
    inputs = (make_float_input(100), make_id_input())

    def __init__(self):
        super().__init__()
        self.label_emb = nn.Embedding(10, 10)
        self.l1 = nn.Sequential(nn.Linear(110, 64 * 16))
        self.conv_blocks = nn.Sequential(
            nn.BatchNorm2d(64), nn.Conv2d(64, 32, 3), nn.ReLU(), nn.Conv2d(32, 3, 1), nn.Tanh()
        )

    def forward(self, noise, label):
        return self.conv_blocks(
            self.l1(concat_features(noise, self.label_emb(label))).view(-1, 64, 4, 4)
        )


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ff, self.act = nn.Linear(width, width), nn.GELU()

    def forward(self, x):
        return x + self.act(self.ff(x))


class PointDiffusion(nn.Module):
    inputs = (make_float_input(2), make_float_input(16))

    def __init__(self):
        super().__init__()
        self.input_layer = nn.Linear(2, 128)
        self.blocks = nn.Sequential(*(ResidualBlock(128) for _ in range(3)))
        self.to_noise = nn.Linear(128, 2)
        self.time_mlp = make_mlp(16, 128, 128)

    def forward(self, x, time):
        return self.to_noise(self.blocks(self.input_layer(x) + self.time_mlp(time)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(200, 64), nn.Linear(64, 2 * 8)

    def forward(self, x):
        return sample_latent(*self.linear2(relu(self.linear1(x))).chunk(2, 1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(8, 64), nn.Linear(64, 200)

    def forward(self, x):
        return self.linear2(relu(self.linear1(x)))


class TwoPartVariational(nn.Module):
    inputs = (make_float_input(200),)

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()

    def forward(self, x):
        return self.decoder(self.encoder(x))
