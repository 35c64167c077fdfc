"""Policies, critics and world models."""

import torch
from torch import nn
from torch.nn.functional import relu

from .parts import concat_features, make_float_input, make_id_input, make_mlp


class QNetwork(nn.Module):
    inputs = (make_float_input(4),)

    def __init__(self):
        super().__init__()
        self.layer1 = nn.Linear(4, 128)
        self.layer2 = nn.Linear(128, 128)
        self.layer3 = nn.Linear(128, 2)

    def forward(self, x):
        return self.layer3(relu(self.layer2(relu(self.layer1(x)))))


class Reinforce(nn.Module):
    inputs = (make_float_input(8),)

    def __init__(self):
        super().__init__()
        self.affine1 = nn.Linear(8, 128)
        self.dropout = nn.Dropout(0.5)
        self.affine2 = nn.Linear(128, 4)

    def forward(self, x):
        return self.affine2(relu(self.dropout(self.affine1(x)))).softmax(1)


class LateActionCritic(nn.Module):
    inputs = (make_float_input(17), make_float_input(6))

    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(17, 400)
        self.fc2 = nn.Linear(406, 300)
        self.fc3 = nn.Linear(300, 1)

    def forward(self, state, action):
        return self.fc3(relu(self.fc2(concat_features(relu(self.fc1(state)), action))))


class TwinCritic(nn.Module):
    inputs = (make_float_input(11), make_float_input(3))

    def __init__(self):
        super().__init__()
        self.l1, self.l2, self.l3 = nn.Linear(14, 256), nn.Linear(256, 256), nn.Linear(256, 1)
        self.l4, self.l5, self.l6 = nn.Linear(14, 256), nn.Linear(256, 256), nn.Linear(256, 1)

    def forward(self, state, action):
        x = concat_features(state, action)
        return self.l3(relu(self.l2(relu(self.l1(x))))), self.l6(relu(self.l5(relu(self.l4(x)))))


class SharedTrunk(nn.Module):
    inputs = (make_float_input(12),)

    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(12, 64)
        self.actor = nn.Linear(64, 5)
        self.relu = nn.ReLU()
        self.critic = nn.Linear(64, 1)

    def forward(self, x):
        x = self.relu(self.shared(x))
        return self.actor(x), self.critic(x)


class GaussianPolicy(nn.Module):
    inputs = (make_float_input(17),)

    def __init__(self):
        super().__init__()
        self.linear1 = nn.Linear(17, 256)
        self.linear2 = nn.Linear(256, 256)
        self.mean_linear = nn.Linear(256, 6)
        self.log_std_linear = nn.Linear(256, 6)

    def forward(self, x):
        x = relu(self.linear2(relu(self.linear1(x))))
        return self.mean_linear(x), self.log_std_linear(x)


class DuelingAtari(nn.Module):
    inputs = (make_float_input(4, 84, 84),)

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(4, 32, 8, 4)
        self.conv2 = nn.Conv2d(32, 64, 4, 2)
        self.conv3 = nn.Conv2d(64, 64, 3)
        self.fc1_adv, self.fc1_val = nn.Linear(3136, 512), nn.Linear(3136, 512)
        self.fc2_adv, self.fc2_val = nn.Linear(512, 18), nn.Linear(512, 1)

    def forward(self, x):
        x = relu(self.conv3(relu(self.conv2(relu(self.conv1(x)))))).flatten(1)
        return self.fc2_adv(relu(self.fc1_adv(x))) + self.fc2_val(relu(self.fc1_val(x)))


class SeparateAgent(nn.Module):
    inputs = (make_float_input(8),)

    def __init__(self):
        super().__init__()
        self.critic = make_mlp(8, 64, 64, 1)
        self.actor_mean = make_mlp(8, 64, 64, 2)
        self.actor_logstd = nn.Parameter(torch.zeros(1, 2))

    def forward(self, x):
        return self.actor_mean(x), self.actor_logstd.exp(), self.critic(x)


class RecurrentAgent(nn.Module):
    inputs = (make_float_input(1, 42, 42),)

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3, 2, 1)
        self.conv2 = nn.Conv2d(32, 32, 3, 2, 1)
        self.lstm = nn.LSTMCell(32 * 11 * 11, 256)
        self.critic_linear = nn.Linear(256, 1)
        self.actor_linear = nn.Linear(256, 6)

    def forward(self, x):
        hidden, _ = self.lstm(relu(self.conv2(relu(self.conv1(x)))).flatten(1))
        return self.critic_linear(hidden), self.actor_linear(hidden)


class BoardGameNet(nn.Module):
    inputs = (make_float_input(4, 6, 6),)

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(4, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.act_conv = nn.Conv2d(64, 4, 1)
        self.act_fc = nn.Linear(144, 36)
        self.val_conv = nn.Conv2d(64, 2, 1)
        self.val_fc1 = nn.Linear(72, 64)
        self.val_fc2 = nn.Linear(64, 1)

    def forward(self, x):
        x = relu(self.conv2(relu(self.conv1(x))))
        value = self.val_fc2(relu(self.val_fc1(relu(self.val_conv(x)).flatten(1))))
        return self.act_fc(relu(self.act_conv(x)).flatten(1)), value


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.mu = nn.Linear(24, 128), nn.Linear(128, 128), nn.Linear(128, 4)

    def forward(self, x):
        return self.mu(relu(self.fc2(relu(self.fc1(x))))).tanh()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.q = nn.Linear(28, 128), nn.Linear(128, 128), nn.Linear(128, 1)

    def forward(self, state, action):
        return self.q(relu(self.fc2(relu(self.fc1(concat_features(state, action))))))


class OffPolicyAgent(nn.Module):
    inputs = (make_float_input(24), make_float_input(4))

    def __init__(self):
        super().__init__()
        self.pi, self.q1, self.q2 = Actor(), Critic(), Critic()

    def forward(self, state, action):
        return self.pi(state), self.q1(state, action), self.q2(state, action)


class Dynamics(nn.Module):
    inputs = (make_float_input(10), make_float_input(3))

    def __init__(self):
        super().__init__()
        self.body = make_mlp(13, 200, 200, final_activation=nn.SiLU())
        self.next_state = nn.Linear(200, 10)
        self.reward = nn.Linear(200, 1)
        self.done = nn.Linear(200, 2)

    def forward(self, state, action):
        x = self.body(concat_features(state, action))
        return self.next_state(x), self.reward(x), self.done(x)


class Curiosity(nn.Module):
    inputs = (make_float_input(20), make_float_input(20), make_float_input(5))

    def __init__(self):
        super().__init__()
        self.feature = make_mlp(20, 128, 32)
        self.inverse_net = make_mlp(64, 128, 5)
        self.forward_net = make_mlp(37, 128, 32)

    def forward(self, state, following, action):
        a, b = self.feature(state), self.feature(following)
        return self.inverse_net(concat_features(a, b)), self.forward_net(concat_features(a, action))


class TrajectoryTransformer(nn.Module):
    inputs = (make_float_input(5, 11), make_float_input(5, 3), make_id_input(5))

    def __init__(self):
        super().__init__()
        self.embed_time = nn.Embedding(100, 64)
        self.embed_state, self.embed_action = nn.Linear(11, 64), nn.Linear(3, 64)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 128) for _ in range(2))
        self.predict_state = nn.Linear(64, 11)
        self.predict_action = nn.Sequential(nn.Linear(64, 3), nn.Tanh())

    def forward(self, states, actions, times):
        x = self.embed_state(states) + self.embed_action(actions) + self.embed_time(times)
        for block in self.blocks:
            x = block(x)
        return self.predict_state(x), self.predict_action(x)


class NoisyLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight_mu = nn.Parameter(torch.zeros(outputs, inputs))
        self.weight_sigma = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self, x):
        return x @ (self.weight_mu + self.weight_sigma * torch.randn_like(self.weight_mu)).T


class Rainbow(nn.Module):
    inputs = (make_float_input(6),)

    def __init__(self):
        super().__init__()
        self.feature_layer = make_mlp(6, 128, final_activation=nn.ReLU())
        self.advantage_hidden, self.advantage = NoisyLinear(128, 128), NoisyLinear(128, 153)
        self.value_hidden, self.value = NoisyLinear(128, 128), NoisyLinear(128, 51)

    def forward(self, x):
        x = self.feature_layer(x)
        advantage = self.advantage(relu(self.advantage_hidden(x)))
        return advantage, self.value(relu(self.value_hidden(x)))


class MultiDiscretePolicy(nn.Module):
    inputs = (make_float_input(30), make_float_input(7))

    def __init__(self):
        super().__init__()
        self.observation_net, self.goal_net = nn.Linear(30, 96), nn.Linear(7, 32)
        self.trunk = nn.Linear(128, 128)
        self.branches = nn.ModuleList(nn.Linear(128, count) for count in (3, 3, 9))

    def forward(self, observation, goal):
        x = relu(
            self.trunk(
                relu(concat_features(self.observation_net(observation), self.goal_net(goal)))
            )
        )
        return [branch(x) for branch in self.branches]
