"""Make a group of the tasks that Slurm or torchrun has started.

Task 0, the coordinator, leaves keys and its addresses in a shared folder. The other tasks, the workers, find
them there and dial it. From then on each worker sends its report, and the coordinator sends the plan.
"""
