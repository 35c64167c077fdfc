"""Recommenders and tabular models."""

import torch
from torch import nn
from torch.nn.functional import relu

from .parts import concat_features, make_float_input, make_id_input, make_mlp


class Factorization(nn.Module):
    inputs = (make_id_input(), make_id_input())

    def __init__(self):
        super().__init__()
        self.user_factors = nn.Parameter(torch.zeros(900, 20))
        self.item_factors = nn.Parameter(torch.zeros(1600, 20))

    def forward(self, user, item):
        return (self.user_factors[user] * self.item_factors[item]).sum(1)


class NeuralFiltering(nn.Module):
    inputs = (make_id_input(), make_id_input())

    def __init__(self):
        super().__init__()
        self.user_mlp, self.item_mlp = nn.Embedding(900, 32), nn.Embedding(1600, 32)
        self.user_mf, self.item_mf = nn.Embedding(900, 8), nn.Embedding(1600, 8)
        self.fc_layers = nn.ModuleList([nn.Linear(64, 32), nn.Linear(32, 16)])
        self.affine_output = nn.Linear(24, 1)

    def forward(self, user, item):
        x = concat_features(self.user_mlp(user), self.item_mlp(item))
        for layer in self.fc_layers:
            x = relu(layer(x))
        return self.affine_output(concat_features(x, self.user_mf(user) * self.item_mf(item)))


class TwoTowers(nn.Module):
    inputs = (make_id_input(), make_id_input())

    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(900, 48), nn.Embedding(1600, 48)
        self.user_tower, self.item_tower = make_mlp(48, 128, 32), make_mlp(48, 128, 32)

    def forward(self, user, item):
        return (self.user_tower(self.users(user)) * self.item_tower(self.items(item))).sum(1)


class SessionModel(nn.Module):
    inputs = (make_id_input(5),)

    def __init__(self):
        super().__init__()
        self.h2o = nn.Linear(100, 700)
        self.look_up = nn.Embedding(700, 50)
        self.gru = nn.GRU(50, 100, batch_first=True)

    def forward(self, items):
        return self.h2o(self.gru(self.look_up(items))[0])


class WideAndDeep(nn.Module):
    inputs = (make_float_input(40), make_id_input(3))

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(40, 5)
        self.fields = nn.Embedding(500, 12)
        self.deep = make_mlp(36, 64, 32, 5)

    def forward(self, crossed, fields):
        return self.wide(crossed) + self.deep(self.fields(fields).flatten(1))


class DeepAndCross(nn.Module):
    inputs = (make_id_input(4),)

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(500, 10)
        self.cross = nn.ModuleList(nn.Linear(40, 40) for _ in range(3))
        self.deep = make_mlp(40, 64, 24, final_activation=nn.ReLU())
        self.final = nn.Linear(64, 2)

    def forward(self, fields):
        x = first = self.embedding(fields).flatten(1)
        for layer in self.cross:
            x = first * layer(x) + x
        return self.final(concat_features(x, self.deep(first)))


class DenseAndSparse(nn.Module):
    inputs = (make_float_input(13), make_id_input(3))

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(300, 16) for _ in range(3))
        self.bottom = make_mlp(13, 64, 16, final_activation=nn.ReLU())
        self.top = make_mlp(32, 64, 1, final_activation=nn.Sigmoid())

    def forward(self, dense, sparse):
        x = self.bottom(dense)
        features = torch.stack([x, *(table(sparse) for table in self.tables)], 1)
        return self.top(concat_features(x, (features @ features.mT).flatten(1)))


class NextItem(nn.Module):
    inputs = (make_id_input(6),)

    def __init__(self):
        super().__init__()
        self.item_emb, self.pos_emb = nn.Embedding(700, 48), nn.Embedding(6, 48)
        self.attention_layers = nn.ModuleList(nn.MultiheadAttention(48, 2) for _ in range(2))
        self.forward_layers = nn.ModuleList(make_mlp(48, 48, 48) for _ in range(2))
        self.last_norm = nn.LayerNorm(48)

    def forward(self, items):
        x = self.item_emb(items) + self.pos_emb.weight
        for attention, feed_forward in zip(self.attention_layers, self.forward_layers):
            x = x + attention(x, x, x)[0]
            x = x + feed_forward(x)
        return self.last_norm(x) @ self.item_emb.weight.T


class MultiTaskExperts(nn.Module):
    inputs = (make_float_input(30),)

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(make_mlp(30, 64, 16) for _ in range(4))
        self.gates = nn.ModuleList(nn.Linear(30, 4) for _ in range(2))
        self.towers = nn.ModuleList(make_mlp(16, 8, 2) for _ in range(2))

    def forward(self, x):
        experts = torch.stack([expert(x) for expert in self.experts], 1)
        mixes = [(gate(x).softmax(1)[..., None] * experts).sum(1) for gate in self.gates]
        return [tower(mix) for tower, mix in zip(self.towers, mixes)]


class Tabular(nn.Module):
    inputs = (make_id_input(2), make_float_input(6))

    def __init__(self):
        super().__init__()
        self.embeds = nn.ModuleList([nn.Embedding(12, 6), nn.Embedding(40, 20)])
        self.lin1, self.lin2, self.lin3 = nn.Linear(32, 200), nn.Linear(200, 70), nn.Linear(70, 5)
        self.bn1, self.bn2, self.bn3 = nn.BatchNorm1d(6), nn.BatchNorm1d(200), nn.BatchNorm1d(70)

    def forward(self, categories, numbers):
        x = concat_features(
            *(e(categories[:, i]) for i, e in enumerate(self.embeds)), self.bn1(numbers)
        )
        return self.lin3(self.bn3(relu(self.lin2(self.bn2(relu(self.lin1(x)))))))


class HybridRatings(nn.Module):
    inputs = (make_id_input(), make_float_input(300), make_float_input(18))

    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(900, 32)
        self.text_proj, self.genre_proj = nn.Linear(300, 40), nn.Linear(18, 12)
        self.hidden, self.rating = nn.Linear(84, 64), nn.Linear(64, 5)

    def forward(self, user, text, genres):
        x = concat_features(self.user(user), self.text_proj(text), self.genre_proj(genres))
        return self.rating(relu(self.hidden(x)))


class RatingsAutoencoder(nn.Module):
    inputs = (make_float_input(1600),)

    def __init__(self):
        super().__init__()
        self.q_layers = nn.ModuleList([nn.Linear(1600, 600), nn.Linear(600, 200)])
        self.p_layers = nn.ModuleList([nn.Linear(200, 600), nn.Linear(600, 1600)])

    def forward(self, x):
        for layer in (*self.q_layers, *self.p_layers):
            x = layer(x.tanh())
        return x
