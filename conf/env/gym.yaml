# Any Gymnasium environment: env=gym env.id=[module:]ID
id: ???
