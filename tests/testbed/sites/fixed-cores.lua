-- A job has one node, and exactly 3 cores for each GPU. That is not a node's cores divided by its GPUs.
local function given(count)
    return count ~= slurm.NO_VAL16 and count ~= slurm.NO_VAL and count or nil
end

local function count_in(tres)
    return tonumber((tres or ""):match("gpu.-(%d+)$"))
end

function slurm_job_submit(job)
    local gpus = count_in(job.tres_per_node) or count_in(job.tres_per_job) or 0
    local tasks = given(job.ntasks_per_node) or given(job.num_tasks) or 1
    local cores = gpus * (count_in(job.cpus_per_tres) or 0)
    if cores == 0 then
        cores = tasks * (given(job.cpus_per_task) or 1)
    end
    if job.partition == "gpu" and cores ~= 3 * gpus then
        slurm.log_user("This queue gives 3.0 cores with each GPU, not %d cores with %d.", cores, gpus)
        return slurm.ERROR
    end
    return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
