//! Programs that ifs puts first on a job's PATH, so that what the job starts on other nodes sees the pool.
//!
//! Each is a link to this program, which acts by the name that it is called by. A script would not do, because a shell
//! may drop variables, and the folder may not allow execution.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::machine;

pub const SRUN: &str = "srun";
/// The remote shell for MPI.
pub const RSH: &str = "ifs-rsh";
/// Ends the name of a folder that holds the one shim that the rest of the name gives.
const EXTENSION: &str = "ifs-shim";

/// With these, Open MPI and the MPIs that use Hydra start their helpers through [`RSH`].
const MPI_VARIABLES: [(&str, &str); 10] = [
    ("OMPI_MCA_plm", "^slurm,tm,lsf"),
    ("OMPI_MCA_plm_rsh_agent", RSH),
    ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
    ("OMPI_MCA_plm_rsh_disable_qrsh", "1"),
    ("PRTE_MCA_plm", "ssh"),
    ("PRTE_MCA_plm_ssh_agent", RSH),
    ("HYDRA_LAUNCHER", "rsh"),
    ("HYDRA_LAUNCHER_EXEC", RSH),
    ("I_MPI_HYDRA_BOOTSTRAP", "rsh"),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", RSH),
];

pub fn is_shim_folder(dir: &Path) -> bool {
    dir.extension().is_some_and(|extension| extension == EXTENSION)
}

fn folder(name: &OsStr) -> Result<PathBuf> {
    let program = machine::own_program()?;
    let folder = machine::own_links_dir(&program)?.join(name).with_extension(EXTENSION);
    machine::link_program(&program, &folder.join(name))?;
    Ok(folder)
}

/// The variables that put this shim to use.
pub fn variables_for(name: &str) -> Result<Vec<(OsString, OsString)>> {
    let folders = [folder(name.as_ref())?]
        .into_iter()
        .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>());
    let for_mpi = MPI_VARIABLES.into_iter().filter(|_| name == RSH).map(|(name, value)| (name.into(), value.into()));
    Ok(for_mpi.chain([("PATH".into(), env::join_paths(folders)?)]).collect())
}

/// Replaces the folders of another machine's shims with this machine's.
pub fn for_this_machine(path: &OsStr) -> Result<OsString> {
    let own = |dir: PathBuf| match dir.file_stem().filter(|_| is_shim_folder(&dir)) {
        Some(name) => folder(name),
        None => Ok(dir),
    };
    Ok(env::join_paths(env::split_paths(path).map(own).collect::<Result<Vec<_>>>()?)?)
}
