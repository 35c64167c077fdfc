"""Models that are typical of tutorials and first projects."""

import torch
from torch import nn
from torch.nn.functional import max_pool2d, relu, scaled_dot_product_attention

from .parts import concat_features, make_float_input, make_id_input, make_mlp


class Bigram(nn.Module):
    inputs = (make_id_input(8),)

    def __init__(self):
        super().__init__()
        self.tokens, self.lm_head = nn.Embedding(65, 32), nn.Linear(32, 65)

    def forward(self, x):
        return self.lm_head(self.tokens(x))


class BagOfWords(nn.Module):
    inputs = (make_id_input(8),)

    def __init__(self):
        super().__init__()
        self.embedding, self.fc = nn.EmbeddingBag(1000, 64), nn.Linear(64, 4)

    def forward(self, x):
        return self.fc(self.embedding(x))


class LeNet(nn.Module):
    inputs = (make_float_input(3, 32, 32),)

    def __init__(self):
        super().__init__()
        self.conv1, self.pool, self.conv2 = nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = self.pool(relu(self.conv2(self.pool(relu(self.conv1(x)))))).flatten(1)
        return self.fc3(relu(self.fc2(relu(self.fc1(x)))))


class SpatialTransformer(nn.Module):
    inputs = (make_float_input(1, 28, 28),)

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, 10)
        self.localization = nn.Sequential(nn.Conv2d(1, 8, 7, 7), nn.ReLU(), nn.Flatten())
        self.fc_loc = make_mlp(128, 32, 6)

    def forward(self, x):
        affine = self.fc_loc(self.localization(x)).view(-1, 2, 3)
        grid = (x.new_zeros(2, 784, 3) @ affine.mT).view(2, 28, 28, 2)
        x = nn.functional.grid_sample(x, grid, align_corners=False)
        x = max_pool2d(self.conv2(relu(max_pool2d(self.conv1(x), 2))), 2)
        return self.fc2(relu(self.fc1(x.flatten(1))))


class CharacterRNN(nn.Module):
    inputs = (make_float_input(3, 57), make_float_input(128))

    def __init__(self):
        super().__init__()
        self.i2h, self.i2o = nn.Linear(185, 128), nn.Linear(185, 18)
        self.softmax = nn.LogSoftmax(1)

    def forward(self, letters, hidden):
        for letter in letters.unbind(1):
            both = concat_features(letter, hidden)
            hidden, output = self.i2h(both), self.i2o(both)
        return self.softmax(output)


class Tagger(nn.Module):
    inputs = (make_id_input(7),)

    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(500, 32)
        self.lstm = nn.LSTM(32, 24, bidirectional=True)
        self.hidden2tag = nn.Linear(48, 9)
        self.transitions = nn.Parameter(torch.zeros(9, 9))

    def forward(self, words):
        return (
            self.hidden2tag(self.lstm(self.word_embeddings(words))[0])[..., None] + self.transitions
        )


class SentenceCNN(nn.Module):
    inputs = (make_id_input(12),)

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(500, 50)
        self.convs = nn.ModuleList(nn.Conv2d(1, 100, (size, 50)) for size in (3, 4, 5))
        self.dropout, self.linear = nn.Dropout(), nn.Linear(300, 2)

    def forward(self, words):
        x = self.embed(words)[:, None]
        return self.linear(
            self.dropout(concat_features(*(conv(x).amax((2, 3)) for conv in self.convs)))
        )


class AttentiveDecoder(nn.Module):
    inputs = (make_id_input(), make_float_input(64), make_float_input(10, 64))

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(400, 64)
        self.attn, self.attn_combine = nn.Linear(128, 10), nn.Linear(128, 64)
        self.gru, self.out = nn.GRUCell(64, 64), nn.Linear(64, 400)

    def forward(self, word, hidden, memory):
        x = self.embedding(word)
        context = (self.attn(concat_features(x, hidden)).softmax(1)[:, None] @ memory)[:, 0]
        return self.out(self.gru(relu(self.attn_combine(concat_features(x, context))), hidden))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(64, 16, bias=False) for _ in range(3))

    def forward(self, x):
        return scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(Head() for _ in range(4))
        self.proj, self.ffwd = nn.Linear(64, 64), make_mlp(64, 256, 64)

    def forward(self, x):
        x = x + self.proj(torch.cat([head(x) for head in self.heads], -1))
        return x + self.ffwd(x)


class TinyGPT(nn.Module):
    inputs = (make_id_input(8),)

    def __init__(self):
        super().__init__()
        self.token_table = nn.Embedding(65, 64)
        self.positions = nn.Parameter(torch.zeros(8, 64))
        self.blocks = nn.Sequential(Block(), Block())
        self.ln_f, self.to_vocab = nn.LayerNorm(64), nn.Linear(64, 65)

    def forward(self, x):
        return self.to_vocab(self.ln_f(self.blocks(self.token_table(x) + self.positions)))


class PatchTransformer(nn.Module):
    inputs = (make_float_input(16, 48),)

    def __init__(self):
        super().__init__()
        self.input_layer = nn.Linear(48, 64)
        self.transformer = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
        )
        self.mlp_head = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 10))
        self.pos_embedding = nn.Parameter(torch.zeros(1, 16, 64))

    def forward(self, patches):
        x = self.transformer(self.input_layer(patches) + self.pos_embedding)
        return self.mlp_head(x.mean(1))


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x, adjacency):
        return adjacency @ (x @ self.weight) + self.bias


class GraphNetwork(nn.Module):
    inputs = (make_float_input(140), make_float_input(2))

    def __init__(self):
        super().__init__()
        self.gc1, self.gc2 = GraphConvolution(140, 16), GraphConvolution(16, 7)

    def forward(self, x, adjacency):
        return self.gc2(relu(self.gc1(x, adjacency)), adjacency)


class RadianceField(nn.Module):
    inputs = (make_float_input(63), make_float_input(27))

    def __init__(self):
        super().__init__()
        self.pts_linears = nn.ModuleList(nn.Linear(width, 256) for width in (63, 256, 319))
        self.views_linear = nn.Linear(283, 128)
        self.feature_linear = nn.Linear(256, 256)
        self.alpha_linear, self.rgb_linear = nn.Linear(256, 1), nn.Linear(128, 3)

    def forward(self, points, views):
        first, second, third = self.pts_linears
        x = relu(third(concat_features(points, relu(second(relu(first(points)))))))
        colour = self.rgb_linear(
            relu(self.views_linear(concat_features(self.feature_linear(x), views)))
        )
        return colour, self.alpha_linear(x)


class FaceAttributes(nn.Module):
    inputs = (make_float_input(3, 16, 16),)

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()
        )
        self.fc = nn.Linear(64, 128)
        self.age, self.smile, self.box = nn.Linear(128, 8), nn.Linear(128, 2), nn.Linear(128, 4)

    def forward(self, x):
        x = relu(self.fc(self.features(x).mean((2, 3))))
        return self.age(x), self.smile(x), self.box(x)


class Contrastive(nn.Module):
    inputs = (make_float_input(3, 16, 16),)

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 96, 3))
        self.projector, self.predictor = make_mlp(96, 256, 64), make_mlp(64, 256, 64)

    def forward(self, x):
        return self.predictor(self.projector(self.backbone(x).mean((2, 3))))


class Forecaster(nn.Module):
    inputs = (make_float_input(7, 24),)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(7, 32, 3)
        self.rnn = nn.GRU(32, 50, 2, batch_first=True)
        self.dense, self.act, self.horizon = nn.Linear(50, 25), nn.ReLU(), nn.Linear(25, 12)

    def forward(self, x):
        return self.horizon(self.act(self.dense(self.rnn(self.conv(x).mT)[0][:, -1])))


class SuperResolution(nn.Module):
    inputs = (make_float_input(1, 12, 12),)

    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()
        self.conv1, self.conv2 = nn.Conv2d(1, 64, 5), nn.Conv2d(64, 32, 3)
        self.conv3, self.shuffle = nn.Conv2d(32, 9, 3), nn.PixelShuffle(3)

    def forward(self, x):
        return self.shuffle(self.conv3(self.relu(self.conv2(self.relu(self.conv1(x))))))


class PhysicsInformed(nn.Module):
    inputs = (make_float_input(3),)

    def __init__(self):
        super().__init__()
        widths = (3, 40, 40, 40, 3)
        self.linears = nn.ModuleList(nn.Linear(*widths[i : i + 2]) for i in range(4))
        self.activation = nn.Tanh()

    def forward(self, x):
        for linear in self.linears[:-1]:
            x = self.activation(linear(x))
        return self.linears[-1](x)


class Captioner(nn.Module):
    inputs = (make_float_input(512), make_id_input(5))

    def __init__(self):
        super().__init__()
        self.project, self.bn = nn.Linear(512, 64), nn.BatchNorm1d(64)
        self.embed = nn.Embedding(800, 64)
        self.lstm, self.linear = nn.LSTM(64, 128, batch_first=True), nn.Linear(128, 800)

    def forward(self, image, words):
        first = self.bn(self.project(image))[:, None]
        return self.linear(self.lstm(concat_features(first, self.embed(words)))[0])
