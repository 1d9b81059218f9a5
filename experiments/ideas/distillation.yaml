# The teacher is the run that `make train` leaves.
train:
  objective: experiments.ideas.distillation:Distil
  objective_options: {teacher: runs/tiny}
