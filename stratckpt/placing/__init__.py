"""A target strategy from parallel degrees alone, without launching the job to get one."""
