name: cartpole
id: CartPole-v1
