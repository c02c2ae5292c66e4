//! The `state` folder's SQLite file. During an upgrade, two processes have it open.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, TransactionBehavior, params};
use tokio::sync::Mutex;

use super::entries::{PAGE, StateEntry};

/// A release that changes what the file holds must raise this, and migrate the older.
const VERSION: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (
        number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, stamp INTEGER NOT NULL, value TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);";
const INSERT_IF_NEWS: &str = "
    INSERT OR REPLACE INTO entries (name, stamp, value) SELECT ?1, ?2, ?3 WHERE NOT EXISTS (
        SELECT 1 FROM entries WHERE name = ?1 AND (CAST(stamp AS INTEGER) > ?2 OR (stamp = ?2 AND value = ?3))
    )";
/// How long another process may hold the file.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long any work on the file may take.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

pub fn file_in(folder: &Path) -> PathBuf {
    folder.join("state.sqlite")
}

/// All that a file holds.
#[derive(Default)]
pub struct StateContents {
    pub entries: Vec<StateEntry>,
    pub last_number: i64,
    /// What this gateway keeps for itself, and never shares.
    pub notes: BTreeMap<String, String>,
}

/// Entries in the order in which they were written.
pub struct EntryPage {
    pub entries: Vec<StateEntry>,
    /// The number from which the next page goes on.
    pub last_number: i64,
}

impl StateContents {
    /// Reading changes nothing, and works on a full disk. A file that is not there is empty.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_either_way(path).with_context(|| format!("cannot read the state in {}", path.display()))
    }

    fn read_either_way(path: &Path) -> Result<Self> {
        if !path.try_exists()? {
            return Ok(Self::default());
        }
        match Self::read_shared(path) {
            Ok(contents) => Ok(contents),
            Err(first_error) => Self::read_alone(path).map_err(|_| first_error),
        }
    }

    fn read_shared(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        Self::read_from(&connection)
    }

    /// Sharing the file takes an index beside it. If there is no room for that, nobody is writing to it.
    fn read_alone(path: &Path) -> Result<Self> {
        let connection = Connection::open_with_flags_and_vfs(path, OpenFlags::SQLITE_OPEN_READ_ONLY, "unix-none")?;
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        Self::read_from(&connection)
    }

    fn read_from(connection: &Connection) -> Result<Self> {
        let has_tables = version_of(connection)? > 0;
        if !has_tables {
            return Ok(Self::default());
        }
        let EntryPage { entries, last_number } = entries_after(connection, 0, i64::MAX)?;
        let mut query = connection.prepare("SELECT CAST(name AS BLOB), CAST(value AS BLOB) FROM notes")?;
        let mut rows = query.query([])?;
        let mut notes = BTreeMap::new();
        while let Some(row) = rows.next()? {
            notes.insert(text(row, 0)?, text(row, 1)?);
        }
        Ok(Self { entries, last_number, notes })
    }
}

/// The file, for a thread that must not wait for a disk.
pub struct Disk {
    pub path: PathBuf,
    database: Arc<Mutex<Database>>,
}

impl Disk {
    /// Makes the folder and the file, if they are not there.
    pub fn new(folder: &Path) -> Result<Self> {
        let path = file_in(folder);
        let identity =
            create(folder, &path).with_context(|| format!("cannot keep the state in {}", folder.display()))?;
        let database = Database { path: path.clone(), identity, connection: None };
        Ok(Self { path, database: Arc::new(Mutex::new(database)) })
    }

    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let working = async {
            let mut database = Arc::clone(&self.database).lock_owned().await;
            tokio::task::spawn_blocking(move || work(&mut database)).await?
        };
        let outcome = match tokio::time::timeout(STALL_TIMEOUT, working).await {
            Ok(outcome) => outcome,
            Err(_) => Err(anyhow!("its disk has not answered for {STALL_TIMEOUT:?}")),
        };
        outcome.with_context(|| format!("cannot use the state in {}", self.path.display()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileIdentity {
    device: u64,
    inode: u64,
}

pub struct Database {
    path: PathBuf,
    identity: FileIdentity,
    /// The file is opened when it is first needed, and again if that failed.
    connection: Option<Connection>,
}

impl Database {
    /// The identity changes if another file is put in this one's place.
    pub fn identity(&mut self) -> Result<FileIdentity> {
        self.connection()?;
        Ok(self.identity)
    }

    /// Writes to a file that has been deleted would succeed, and be lost.
    fn connection(&mut self) -> Result<&mut Connection> {
        let identity = identity_of(&self.path).context("the file is gone")?;
        if identity != self.identity {
            self.identity = identity;
            self.connection = None;
        }
        match &mut self.connection {
            Some(connection) => {
                ensure!(self.path.metadata()?.len() > 0, "the file has been emptied");
                Ok(connection)
            }
            none => Ok(none.insert(connect(&self.path)?)),
        }
    }

    /// Keeps the entries that are news. Any write outlasts a crash of the process. One that `is_durable` also outlasts
    /// a loss of power, and is moved into the main file. An error means that nothing has changed.
    pub fn merge(&mut self, entries: &[StateEntry], is_durable: bool) -> Result<()> {
        let connection = self.connection()?;
        connection.pragma_update(None, "synchronous", if is_durable { "FULL" } else { "NORMAL" })?;
        let change = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for StateEntry { name, stamp, value } in entries {
            change.prepare_cached(INSERT_IF_NEWS)?.execute(params![name, stamp, value])?;
        }
        change.commit()?;
        if is_durable && let Err(error) = self.empty_log() {
            tracing::warn!(path = %self.path.display(), "{error:#}");
        }
        Ok(())
    }

    /// Moves the log into the main file, and syncs both. A part of it that was left could bring back older pages.
    fn empty_log(&mut self) -> Result<()> {
        let checkpoint = self.connection()?.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
        let is_busy: bool = checkpoint.context("the change is only in its write-ahead log")?;
        ensure!(!is_busy, "another program is reading it, so the change is only in its write-ahead log");
        Ok(())
    }

    /// Copies as much of the log into the main file as takes no waiting.
    pub fn checkpoint(&mut self) -> Result<()> {
        Ok(self.connection()?.query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))?)
    }

    /// A page of what has changed after `number`.
    pub fn since(&mut self, number: i64) -> Result<EntryPage> {
        entries_after(self.connection()?, number, PAGE as i64)
    }

    pub fn forget(&mut self, names: &[String]) -> Result<()> {
        let change = self.connection()?.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for name in names {
            change.prepare_cached("DELETE FROM entries WHERE name = ?1")?.execute([name])?;
        }
        Ok(change.commit()?)
    }

    pub fn note(&mut self, name: &str) -> Result<Option<String>> {
        let query = "SELECT CAST(value AS BLOB) FROM notes WHERE name = ?1";
        Ok(self.connection()?.query_row(query, [name], |row| text(row, 0)).optional()?)
    }

    /// Writes only if the note says something else.
    pub fn set_note(&mut self, name: &str, value: &str) -> Result<()> {
        if self.note(name)?.as_deref() == Some(value) {
            return Ok(());
        }
        self.connection()?.execute("INSERT OR REPLACE INTO notes VALUES (?1, ?2)", [name, value])?;
        self.empty_log()
    }
}

fn identity_of(path: &Path) -> std::io::Result<FileIdentity> {
    let file = path.metadata()?;
    Ok(FileIdentity { device: file.dev(), inode: file.ino() })
}

fn create(folder: &Path, path: &Path) -> std::io::Result<FileIdentity> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    // SQLite would let everyone read a file that it made. One that exists is not opened, since closing a file drops
    // the process's locks on it.
    if !path.exists() {
        std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
    }
    identity_of(path)
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    let version = version_of(&connection)?;
    connection.pragma_update(None, "journal_mode", "WAL")?;
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    if version < VERSION {
        connection.execute_batch(&format!("BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;"))?;
    }
    Ok(connection)
}

fn version_of(connection: &Connection) -> Result<i64> {
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version <= VERSION, "it is of version {version}, and this release reads up to {VERSION}");
    Ok(version)
}

/// A damaged row is read as far as it can be, so that it costs no other row.
fn entries_after(connection: &Connection, number: i64, limit: i64) -> Result<EntryPage> {
    let mut query = connection.prepare_cached(
        "SELECT number, CAST(name AS BLOB), CAST(stamp AS INTEGER), CAST(value AS BLOB)
         FROM entries WHERE number > ?1 ORDER BY number LIMIT ?2",
    )?;
    let mut rows = query.query([number, limit])?;
    let mut page = EntryPage { entries: Vec::new(), last_number: number };
    while let Some(row) = rows.next()? {
        page.last_number = row.get(0)?;
        page.entries.push(StateEntry { name: text(row, 1)?, stamp: row.get(2)?, value: text(row, 3)? });
    }
    Ok(page)
}

fn text(row: &Row, column: usize) -> rusqlite::Result<String> {
    Ok(String::from_utf8_lossy(&row.get::<_, Vec<u8>>(column)?).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path) -> Database {
        Arc::into_inner(Disk::new(folder).unwrap().database).unwrap().into_inner()
    }

    fn entry(name: i64, stamp: i64) -> StateEntry {
        StateEntry { name: name.to_string(), stamp, value: stamp.to_string() }
    }

    #[test]
    fn any_order_of_the_same_entries_leaves_the_same_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut entries = Vec::from_iter((0..60).map(|stamp| entry(stamp % 3, stamp / 2)));
        for _ in 0..5 {
            let folder = tempfile::tempdir().unwrap();
            random.shuffle(&mut entries);
            for some in entries.chunks(7) {
                open(folder.path()).merge(some, false).unwrap();
            }
            let mut kept = StateContents::read(&file_in(folder.path())).unwrap().entries;
            kept.sort_by(|a, b| a.name.cmp(&b.name));
            assert_eq!(kept, [entry(0, 28), entry(1, 29), entry(2, 29)]);
        }
    }

    #[test]
    fn a_file_that_is_read_alone_gives_what_is_only_in_its_log() {
        let folder = tempfile::tempdir().unwrap();
        let copy = tempfile::tempdir().unwrap();
        let mut database = open(folder.path());
        database.merge(&[entry(1, 1)], false).unwrap();
        for name in ["state.sqlite", "state.sqlite-wal"] {
            std::fs::copy(folder.path().join(name), copy.path().join(name)).unwrap();
        }
        assert_eq!(StateContents::read_alone(&file_in(copy.path())).unwrap().entries, [entry(1, 1)]);
    }

    #[test]
    fn a_change_is_made_and_acknowledged_while_a_backup_reads_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut database = open(folder.path());
        database.connection().unwrap().busy_timeout(Duration::ZERO).unwrap();
        let backup = Connection::open(file_in(folder.path())).unwrap();
        backup.execute_batch("BEGIN; SELECT * FROM entries;").unwrap();
        database.merge(&[entry(1, 1)], true).unwrap();
        assert_eq!(database.since(0).unwrap().entries, [entry(1, 1)]);
    }

    #[test]
    fn a_later_releases_file_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        open(folder.path()).connection().unwrap().pragma_update(None, "user_version", VERSION + 1).unwrap();
        let errors =
            [open(folder.path()).identity().unwrap_err(), StateContents::read(&file_in(folder.path())).err().unwrap()];
        assert!(errors.iter().all(|error| format!("{error:#}").contains("this release reads up to")));
    }
}
