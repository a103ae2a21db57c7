use super::Nft;
use super::monitor::Monitor;
use crate::error::{During, Result};

/// A part of Marline that has tables.
pub trait Owner {
    /// The name of its table in each family.
    const TABLE: &'static str;

    fn new(nft: Nft) -> Self;

    /// Undoes whatever is safe only while the tables are there.
    fn before_removal(_nft: &mut Nft) -> Result<()> {
        Ok(())
    }
}

/// An owner of tables that is opened when first needed, so that a kernel without nftables matters only to parts
/// that are on. Opening needs a Tokio runtime.
pub struct Lazy<T>(Option<(T, Monitor)>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Owner> Lazy<T> {
    pub fn get(&mut self) -> Result<&mut T> {
        let opened = match self.0.take() {
            Some(opened) => opened,
            None => {
                let nft = Nft::open()?;
                let monitor = Monitor::open(T::TABLE, nft.0.port).during("watch nftables")?;
                (T::new(nft), monitor)
            }
        };
        Ok(&mut self.0.insert(opened).0)
    }

    /// Waits until another program may have changed the tables. Dropping the future loses nothing.
    pub async fn disturbed(&mut self) {
        match &mut self.0 {
            Some((_, monitor)) => monitor.disturbed().await,
            None => std::future::pending().await,
        }
    }

    /// Deletes the tables, and returns how many there were.
    pub fn remove(&mut self) -> Result<usize> {
        self.0 = None;
        match Nft::open().and_then(|mut nft| nft.remove(T::TABLE, T::before_removal)) {
            Err(error) if error.is_unsupported() => Ok(0),
            result => result,
        }
    }
}
