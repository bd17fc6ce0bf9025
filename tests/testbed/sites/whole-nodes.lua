-- Every job gets whole nodes, and may ask for 6 of their 8 cores.
function slurm_job_submit(job)
    if job.min_cpus > 6 * (job.min_nodes ~= slurm.NO_VAL and job.min_nodes or 1) then
        slurm.log_user("Some cores are kept for the system.")
        return slurm.ERROR
    end
    job.shared = 0
    return slurm.SUCCESS
end

function slurm_job_modify() return slurm.SUCCESS end
