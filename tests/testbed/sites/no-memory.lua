-- Memory follows the cores. Jobs can neither submit jobs nor be requeued.
local function refuse(text)
    slurm.log_user(text)
    return slurm.ERROR
end

function slurm_job_submit(job)
    if job.min_mem_per_node or job.min_mem_per_cpu or job.mem_per_tres then
        return refuse("Do not ask for memory here.")
    end
    -- All nodes share one munged, so alloc_node is the same for all. sbatch itself sets this variable.
    if (job.environment and job.environment.SLURM_SUBMIT_HOST or ""):match("^[cg]pu%d") then
        return refuse("Submit from a login node.")
    end
    job.requeue = 0
    return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
