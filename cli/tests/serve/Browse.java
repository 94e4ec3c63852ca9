import java.lang.reflect.Method;
import java.math.BigDecimal;
import java.sql.*;
import java.time.Instant;
import java.util.*;

/** Prints what Arrow's JDBC driver finds, as `name=value` lines. Takes a URL and a token. */
public class Browse {
  static void print(String name, ResultSet rows, String... columns) throws SQLException {
    List<String> found = new ArrayList<>();
    while (rows.next()) {
      for (String column : columns) found.add(rows.getString(column));
    }
    rows.close();
    System.out.println(name + "=" + String.join(",", found));
  }

  public static void main(String[] arguments) throws Exception {
    try (Connection connection = DriverManager.getConnection(arguments[0], "anyone", arguments[1])) {
      DatabaseMetaData about = connection.getMetaData();
      System.out.println("product=" + about.getDatabaseProductName());
      List<String> failed = new ArrayList<>();
      for (Method fact : DatabaseMetaData.class.getMethods()) {
        try {
          if (fact.getParameterCount() == 0 && fact.invoke(about) instanceof ResultSet rows) rows.close();
        } catch (ReflectiveOperationException error) {
          failed.add(fact.getName() + ": " + error.getCause());
        }
      }
      System.out.println("failed=" + failed);
      print("catalogs", about.getCatalogs(), "TABLE_CAT");
      print("schemas", about.getSchemas(), "TABLE_SCHEM");
      print("types", about.getTableTypes(), "TABLE_TYPE");
      print("tables", about.getTables(null, null, "%", new String[] {"TABLE"}), "TABLE_NAME");
      print("columns", about.getColumns(null, "public", "daily", "%"), "COLUMN_NAME", "TYPE_NAME");
      print("primary", about.getPrimaryKeys(null, null, "usage"), "COLUMN_NAME");
      print("imported", about.getImportedKeys(null, null, "usage"), "PKTABLE_NAME");
      print("exported", about.getExportedKeys(null, null, "usage"), "PKTABLE_NAME");
      print("crossed", about.getCrossReference(null, null, "usage", null, null, "daily"), "PKTABLE_NAME");

      String sql = "SELECT count(*) AS n, sum(cost) AS cost FROM usage"
          + " WHERE account = ? AND output_tokens > ? AND event_time >= ? AND cost > ? LIMIT ?";
      try (PreparedStatement statement = connection.prepareStatement(sql)) {
        for (String account : List.of("acme", "globex")) {
          statement.setString(1, account);
          statement.setLong(2, 5);
          statement.setTimestamp(3, Timestamp.from(Instant.parse("2026-09-02T12:00:00Z")));
          statement.setBigDecimal(4, new BigDecimal("0.0007").setScale(18));
          statement.setInt(5, 1);
          print(account, statement.executeQuery(), "n", "cost");
        }
      }
      try (Statement statement = connection.createStatement()) {
        print("whole", statement.executeQuery("SELECT * FROM datafusion.public.usage ORDER BY call_id LIMIT 1"),
            "account", "event_time");
        statement.executeUpdate("DELETE FROM usage");
      } catch (SQLException refusal) {
        System.out.println("delete=" + refusal.getMessage().contains("only reads"));
      }
    }
  }
}
