//! Races for names: directories that are moved into each other, and files that many create at once.

use futures_util::future::join_all;
use ifs_proto::{Error, Result};

use super::Round;
use crate::chance::{dawdle, pick};
use crate::world::{Process, is_failure};

const DIRECTORIES: usize = 5;

/// Lists the directory and all below it.
async fn directories(process: &Process, top: &str) -> Result<Vec<String>> {
    let (mut found, mut next) = (vec![top.to_owned()], 0);
    // Moves during the walk can lead it round and round.
    while next < found.len().min(4 * DIRECTORIES) {
        let below = process.list(&found[next]).await?;
        found.extend(Vec::from_iter(below.into_iter().map(|(name, _)| format!("{}/{name}", found[next]))));
        next += 1;
    }
    Ok(found)
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// No directory is lost or doubled, whichever moves succeed.
pub async fn race_renames(round: &Round) -> Result<()> {
    for number in 0..DIRECTORIES {
        let process = round.process();
        process.mkdir(&round.path(number)).await?;
        process.sync_names().await?;
    }
    let shuffle = || async {
        let process = round.process();
        let moved = async {
            let found = directories(&process, &round.dir).await?;
            let Some(from) = fastrand::choice(&found[1..]) else { return Ok(()) };
            process.rename(from, &format!("{}/{}", pick(&found), last_name(from))).await
        };
        moved
            .await
            .or_else(|error| if [Error::NotFound, Error::Invalid].contains(&error) { Ok(()) } else { Err(error) })
    };
    round.crowd(5, shuffle).await;
    let found = round.audit(|| async { directories(&round.process(), &round.dir).await }).await?;
    let mut names = Vec::from_iter(found[1..].iter().map(|path| last_name(path).to_owned()));
    names.sort();
    assert!(names.into_iter().eq((0..DIRECTORIES).map(|number| number.to_string())), "moves have left {found:?}");
    Ok(())
}

/// All plain creates get the same file. Of exclusive ones, one wins.
pub async fn race_creates(round: &Round) -> Result<()> {
    for number in 0..10 {
        let (path, exclusive) = (&round.path(number), pick(&[0, libc::O_EXCL]));
        let create = |process: Process| async move {
            dawdle(2).await;
            let made = async {
                let file = process.open(path, libc::O_WRONLY | libc::O_CREAT | exclusive).await?;
                process.call(("fstat", path), file.stat()).await
            };
            (made.await.map(|attr| attr.id), process)
        };
        let outcomes = join_all((0..4).map(|_| create(round.process()))).await;
        let is_doubtful =
            |(made, process): &(Result<_>, Process)| process.has_died() || made.as_ref().is_err_and(is_failure);
        let sure = Vec::from_iter(outcomes.iter().filter(|it| !is_doubtful(it)).map(|it| it.0.clone()));
        let winners = sure.iter().filter(|made| made.is_ok()).count();
        let holds = match exclusive {
            0 => sure.iter().all(|made| made.is_ok() && *made == sure[0]),
            _ => {
                sure.iter().all(|made| matches!(made, Ok(_) | Err(Error::Exists)))
                    && (winners == 1 || winners == 0 && sure.len() < 4)
            }
        };
        assert!(holds, "the creates of {path} gave {sure:?}");
        round.rest().await;
    }
    Ok(())
}
