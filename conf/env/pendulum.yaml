name: pendulum
id: Pendulum-v1
